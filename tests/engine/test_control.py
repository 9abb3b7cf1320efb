"""Transcripts of the control: what it orders when workers hang, flap, leave and return."""

import pytest

from ftcluster.shards import Role
from ftcoord.errors import Internal, InvalidArgument, Unavailable
from tests.engine.script import Script


def test_a_plan_goes_through_its_phases():
    s = Script(stages=2)
    s.join("a")
    assert s.control.reason == s.events[-1] == "1 of 2 workers is here; start a worker with: JOIN"
    s.join("b")
    assert s.said() == ["prepare a", "prepare b"]
    s.answer(kinds=["prepare"])
    assert s.said() == ["assign a", "assign b"]
    s.answer(kinds=["assign"])
    assert (s.said(), s.control.reason) == (["probe a"], "testing the new pipeline")
    s.answer()
    assert s.serving() == ["ab"]


@pytest.mark.parametrize(
    ("answered", "cause"),
    [
        ([], "it made no progress in fetching its weights for 6 s"),
        (["prepare"], "it made no progress in loading its layers for 6 s"),
        (["prepare", "assign"], "it held a step for 6 s, and did not compute"),
    ],
)
def test_a_worker_that_hangs_is_dropped_at_the_deadline_and_left_out_after(answered, cause):
    s = Script()
    s.join("a")
    s.join("b")
    s.answer(kinds=answered)
    s.said()
    s.wait(6)
    assert s.said() == []
    s.wait(0.5)
    assert s.said() == [f"expel a: {cause}", "prepare b"]
    s.join("a")
    s.answer(but="a")
    assert s.serving() == ["b"]


def test_progress_extends_a_deadline_but_only_progress_in_that_phase():
    s = Script("a", stages="auto")
    s.join("b")
    s.wait(1)
    s.answer(but="a")
    for count in range(1, 30):
        s.pulse("a", fetched=count)
        s.wait(5)
    assert s.said() == ["prepare a", "prepare b"]
    for count in range(1, 3):
        s.pulse("a", fetched=29, worked=count)
        s.wait(1)
    assert s.said()[0].startswith("expel a")


def test_of_a_stages_ranks_the_one_that_is_waited_for_is_blamed():
    s = Script(ranks=2)
    for name in "abc":
        s.join(name)
    s.answer(kinds=["prepare"])
    s.pulse("a", epoch=1, waiting=True)
    s.said()
    s.wait(6.5)
    assert [line.split(":")[0] for line in s.said()] == ["expel b", "prepare a", "prepare c"]


def test_a_link_is_dead_when_no_byte_moves_and_not_when_a_step_is_late():
    s = Script("abc", stages=2)
    heard = s.submit()
    s.pulse("a", epoch=1, steps_received=2)
    for piece in range(1, 100):
        s.pulse("b", epoch=1, steps_received=1, worked=piece)
        s.wait(1)
    assert s.said() == []
    s.wait(1)
    assert s.events[-1] == "the link from a to b carried nothing for 2 s"
    s.answer()
    s.compute()
    assert (len(s.control.roster.healthy), heard.finished) == (3, 1)
    assert s.serving() not in (["ab"], ["ba"])


@pytest.mark.parametrize("answered", [[], ["prepare"], ["prepare", "assign"]])
def test_a_drain_whose_successor_dies_fails_and_the_worker_serves_on(answered):
    s = Script("ab")
    heard = s.submit()
    s.leave("a", insist=False)
    s.answer(kinds=answered)
    s.said()
    s.lose("b")
    refusal, *orders = s.said()
    assert refusal.startswith("refuse without a: 0 of 1") and refusal.endswith("lost b: gone")
    assert orders == (["prepare a"] if "assign" in answered else [])
    s.answer()
    s.compute()
    assert (s.serving(), heard.finished, s.control.failovers) == (["a"], 1, 0)


def test_a_drained_worker_takes_its_layers_back_if_the_new_pipeline_fails_to_start():
    s = Script("abc", stages=2)
    heard, big = s.submit(), s.workers["b"]
    s.leave("a", insist=False)
    s.answer(kinds=["prepare", "assign"])
    assert s.serving() == []
    s.lose("c")
    s.lose(big.name)
    s.answer()
    s.compute()
    assert (s.serving(), heard.finished) == (["a"], 1)
    assert "dismiss a" not in s.said()


def test_a_newcomer_that_keeps_dying_in_assign_never_halts_the_pipeline():
    s = Script("a", stages="auto")
    attempts = 0
    for _ in range(300):
        if s.workers.get("b") not in s.control.roster.workers:
            s.join("b")
        s.wait(1)
        s.answer(kinds=["prepare"])
        if "assign b" in s.said():
            attempts += 1
            s.lose("b")
        assert list(s.engine.schedulers) == [1]
    assert attempts == 8  # twice at once, and then after 4, 8, 16, 32, 64 and 120 s


def test_failed_attempts_do_not_put_off_the_recovery_timeout_but_a_slow_load_does():
    s = Script("a")
    heard = s.submit()
    s.lose("a", crashed=False)
    while not heard.error:
        s.join("a")
        s.pulse("a", fetched=1)
        s.wait(2)
        s.lose("a")
    assert isinstance(heard.error, Unavailable) and 100 <= s.now <= 106

    heard = s.submit()
    s.join("slow")
    for count in range(1, 100):
        s.pulse("slow", fetched=count)
        s.wait(5)
    s.answer()
    s.compute()
    assert heard.finished


def test_a_long_prompt_ends_on_the_healthy_worker_beside_one_that_freezes_and_wakes():
    s = Script("ab", stages=2)
    heard = s.submit(prompt=4000, new_tokens=1)
    while not heard.finished:
        s.compute(most=10)
        s.lose("b", crashed=False)
        s.answer()
        s.compute(most=10)
        s.join("b")
        s.answer()
        assert not heard.error
    assert s.serving() == ["a"]
    assert s.computed < 4000 + 3 * 10 * 128  # three pipelines were given up, after ten steps each


def test_a_quarantined_worker_serves_if_nothing_else_can_until_something_else_can():
    s = Script("a")
    for _ in range(3):
        s.lose("a")
        s.join("a")
        s.answer()
    assert (s.serving(), s.control.roster.quarantine_s(s.workers["a"])) == (["a"], 8)
    s.join("b")
    s.answer()
    assert s.serving() == ["b"]


@pytest.mark.parametrize("how", ["silence", "link", "crash", "link, then crash"])
def test_only_crashes_count_against_a_request(how):
    s = Script("ab", stages=2)
    heard, victim = s.submit(), s.workers["b"]
    for name in "cde":
        if "link" in how:
            s.control.link_failed(max(s.engine.schedulers), s.workers["a"], victim, "cut")
        s.lose(victim.name, crashed="crash" in how)
        s.join(name)
        s.answer()
        victim = s.workers[name]
    s.compute()
    assert isinstance(heard.error, Internal) if "crash" in how else heard.finished


def test_the_victims_of_a_guilty_request_are_pardoned():
    s = Script("a")
    heard = s.submit()
    while not heard.error:
        s.lose("a")
        s.join("a")
        s.answer()
    assert s.control.roster.healthy == [s.workers["a"]]


def test_the_last_worker_finishes_all_that_was_accepted_and_nothing_more():
    s = Script("a", kv_cache_tokens=64, max_running=3)
    accepted = [s.submit(20, 40), s.submit(20, 40), s.submit(20, 40, n=3)]
    s.compute(most=20)
    s.leave("a", insist=True)
    late = s.submit()
    s.compute()
    assert [heard.tokens for heard in accepted] == [40, 40, 120]
    assert (s.said(), late.tokens, late.error) == (["dismiss a"], 0, None)
    s.join("b")
    s.answer()
    s.compute()
    assert late.finished


@pytest.mark.parametrize("phases", range(4))
def test_a_stream_ends_when_both_workers_are_told_to_stop_a_moment_apart(phases):
    s = Script("ab", stages=2)
    heard = s.submit()
    s.leave("a", insist=True)
    s.answer(kinds=["prepare", "assign", "probe"][:phases])
    s.leave("b", insist=True)
    s.answer()
    s.compute()
    assert heard.finished
    assert {"dismiss a", "dismiss b"} <= set(s.said())


def test_during_a_drain_towards_a_smaller_worker_a_long_request_is_refused_at_once():
    s = Script("a")
    s.join("small", s.memory_for(blocks=20))
    open_ended = s.submit(prompt=300, new_tokens=None)
    s.leave("a", insist=False)
    with pytest.raises(InvalidArgument, match=r"exceeds max_context \(320\)"):
        s.submit(prompt=1000)
    s.answer()
    s.compute()
    assert (s.serving(), open_ended.tokens) == (["small"], 20)


def test_a_worker_that_must_stop_finishes_a_request_that_its_successor_cannot_hold():
    s = Script("a")
    s.join("small", s.memory_for(blocks=20))
    heard = s.submit(prompt=1000)
    s.leave("a", insist=False)
    assert s.said() == ["refuse without a: the KV cache is too small for a running request"]
    s.leave("a", insist=True)
    s.answer()
    s.compute()
    s.wait(1)
    s.answer()
    assert (heard.finished, s.serving()) == (1, ["small"])
    assert "dismiss a" in s.said()


@pytest.mark.parametrize(("speed", "serving"), [(1e5, "a"), (1e6, "ab"), (1e7, "b")])
def test_a_worker_gets_layers_only_if_that_makes_the_pipeline_faster(speed, serving):
    s = Script("a", stages="auto")
    s.join("b", speed=speed)
    s.wait(1)
    s.answer()
    assert s.serving() == [serving]


def test_a_slow_worker_gets_layers_that_the_context_needs_room_for():
    s = Script(stages="auto")
    s.join("a", s.memory_for(blocks=200))
    s.wait(1)
    s.answer()
    s.join("b", speed=1e5)
    s.wait(1)
    s.answer()
    assert (s.serving(), s.engine.max_context) == (["ab"], 4096)


def test_a_worker_that_returns_with_its_layers_is_used_or_released():
    s = Script("abc", stages=2)
    held = s.workers["a"].holds
    s.lose("a")
    s.answer()
    s.said()
    s.join("a", holds=held)
    assert s.said() == ["release a"]

    s = Script("ab", stages=2)
    s.lose("a")
    s.lose("b")
    s.join("b", holds=Role(range(4, 8)))
    s.join("a", holds=Role(range(4)))
    s.answer()
    assert s.serving() == ["ab"]


@pytest.mark.parametrize(("reserves_kv", "early"), [(True, False), (False, True)])
def test_a_successor_on_the_same_device_loads_early_only_if_both_fit(reserves_kv, early):
    s = Script()
    memory, device = (
        4 * s.memory_for(blocks=256),
        {"shared_memory": "x", "reserves_kv": reserves_kv},
    )
    s.join("a", memory, **device)
    s.answer()
    s.join("b", memory, **device)
    s.said()
    s.leave("a", insist=False)
    s.answer(kinds=["prepare"])
    assert s.said() == ["prepare b", *([] if early else ["release a"]), "assign b"]
    assert s.control.ready == early


def test_a_drain_fails_if_the_successor_turns_out_to_have_too_few_blocks():
    s = Script("ab")
    heard, s.real_blocks["b"] = s.submit(prompt=3000), 100
    s.leave("a", insist=False)
    s.answer()
    assert "refuse without a: the KV cache is too small for a running request" in s.said()
    s.compute()
    assert (heard.finished, s.serving()) == (1, ["a"])


def test_a_drain_that_fails_cuts_no_stream_short():
    s = Script("a")
    s.join("small", s.memory_for(blocks=20))
    heard = s.submit(prompt=300, new_tokens=None)
    s.leave("a", insist=False)
    s.compute(most=50)
    s.answer()
    assert any(line.startswith("refuse without a") for line in s.said())
    s.compute()
    assert heard.tokens == 4096 - 300


def test_ranks_whose_collective_keeps_failing_give_way_to_spares():
    s = Script("abcd", ranks=2)
    while s.serving() == ["ab"]:
        s.control.link_failed(max(s.engine.schedulers), s.workers["a"], None, "lost touch")
        s.answer()
        s.wait(0.5)
        s.answer()
    assert s.serving() == ["cd"] and s.now < 5


def test_a_rank_is_not_blamed_for_partners_that_crash():
    s = Script("abcd", ranks=2)
    for partner in "bc":
        s.control.link_failed(max(s.engine.schedulers), s.workers["a"], None, "lost touch")
        s.lose(partner)
        s.answer()
        s.wait(2)
    assert [s.control.roster.failures(s.workers[name]) for name in "abc"] == [0, 1, 1]
