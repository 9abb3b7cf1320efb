"""No schedule hangs, leaks, reads a stale block or changes an output."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftcoord.engine import kv_manager
from ftcoord.engine.deadlines import Deadlines
from ftcoord.engine.kv_manager import KvManager
from ftcoord.engine.roster import Roster
from ftcoord.engine.scheduler import Scheduler
from ftworker.speculation import DraftModel
from ftworker.stage import Stage
from tests.engine import simulation
from tests.engine.simulation import Simulation, schedule

seeds, stages = st.integers(0, 2**32), st.integers(1, 8)
examples = settings(max_examples=80, deadline=None, derandomize=True)


@examples
@given(seeds, stages)
def test_stops_cancels_and_a_tight_cache(seed, stages):
    Simulation(seed, stages).run()


@examples
@given(seeds, stages, st.integers(1, 8))
def test_workers_that_fail_leave_join_hang_and_flap(seed, stages, faults):
    Simulation(seed, stages, faults=faults).run()


@examples
@given(seeds, stages, st.integers(0, 2))
def test_a_request_that_crashes_stages_fails_alone(seed, stages, faults):
    Simulation(seed, stages, faults=faults, poison=True).run()


@examples
@given(seeds, stages, st.integers(0, 4), st.sampled_from(["recurrent", "long"]))
def test_recurrent_states_and_sequences_that_outgrow_their_keys(seed, stages, faults, model):
    Simulation(seed, stages, faults=faults, model=model).run()


@examples
@given(seeds, st.integers(1, 3), st.sampled_from([2, 3, "auto"]), st.integers(0, 6))
def test_replicas(seed, stages, replicas, faults):
    Simulation(seed, stages, replicas=replicas, faults=faults, size=8, on_wire=False).run()


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 100_000, 25_000))
def test_a_share_of_the_long_run(first):
    for seed in range(first, first + 1000):
        schedule(seed).run()


def run_until_caught(seeds=300, **options):
    for seed in range(seeds):
        Simulation(seed, 3, **options).run()


def test_it_catches_a_stage_that_swallows_an_emptied_step():
    class Swallowing(Stage):
        def execute(self, step):
            return super().execute(step) if step.rows else None

    # The step's deadline ends the hang, at the price of a pipeline that no fault accounts for.
    with pytest.raises(AssertionError, match="wasted work"):
        run_until_caught(stage_type=Swallowing)


def test_it_catches_a_stage_that_keeps_a_late_stop():
    class Hoarding(Stage):
        def stop(self, stop):
            self.stopped.update(stop.last_steps)

    with pytest.raises(AssertionError, match="leaked"):
        run_until_caught(stage_type=Hoarding)


def test_it_catches_beams_that_write_to_a_block_they_have_not_copied(monkeypatch):
    advance = KvManager.advance
    monkeypatch.setattr(KvManager, "advance", lambda self, sequence, _: advance(self, sequence, []))
    with pytest.raises(AssertionError, match=r"stale block|never written"):
        run_until_caught()


def test_it_catches_a_draft_model_that_keeps_rejected_tokens(monkeypatch):
    def keeping(self, history):
        if window := self._windows.get(history.start.sequence):
            window.settled = min(len(window.cached), len(history.tokens) - window.skipped - 1)
        return opened(self, history)

    opened = DraftModel.open
    monkeypatch.setattr(DraftModel, "open", keeping)
    with pytest.raises(AssertionError, match="stale draft"):
        run_until_caught()


def test_it_catches_beams_that_share_a_recurrent_state(monkeypatch):
    monkeypatch.setattr(KvManager, "unshare_state", lambda *_: None)
    with pytest.raises(AssertionError, match="stale state"):
        run_until_caught(model="recurrent")


def test_it_catches_a_cache_hit_on_keys_from_the_other_table(monkeypatch):
    key = kv_manager._key
    monkeypatch.setattr(kv_manager, "_key", lambda *arguments: key(*arguments[:-1], long=False))
    with pytest.raises(AssertionError, match="the other table"):
        run_until_caught(model="long")


def test_it_catches_a_control_with_no_deadlines(monkeypatch):
    monkeypatch.setattr(Deadlines, "check", lambda *_: None)
    with pytest.raises(AssertionError, match="hang"):
        run_until_caught(faults=6, size=4)


def test_it_catches_a_control_with_no_quarantine(monkeypatch):
    monkeypatch.setattr(simulation, "MOST_EVENTS", 8000)  # a livelock uses them all
    run_until_caught(10, faults=6, size=4)
    monkeypatch.setattr(Roster, "_quarantine", lambda *_: None)
    with pytest.raises(AssertionError, match=r"wasted work|hang|livelock|unfair blame"):
        run_until_caught(10, faults=6, size=4)


def test_its_schedules_reach_the_hard_cases(monkeypatch):
    preempt, preempted = Scheduler.preempt, []

    def counting(self, job):
        preempted.append(job in self.running)
        preempt(self, job)

    monkeypatch.setattr(Scheduler, "preempt", counting)
    runs = [Simulation(seed, 3).run() for seed in range(30)]
    clients = [client for run in runs for client in run.clients]
    assert any(preempted)
    assert any(p.counters.rows_skipped for run in runs for p in run.fleet.processes.values())
    counters = [process.counters for run in runs for process in run.fleet.processes.values()]
    assert any(0 < each.draft_tokens_accepted < each.draft_tokens for each in counters)
    assert any(client.state.cached_tokens for client in clients)
    assert any(client.cancelled and client.outputs for client in clients)
    assert any(Simulation(seed, 3, faults=3).run().control.failovers for seed in range(30))
