"""Who forms which pipeline, and which pipeline gets which job."""

import random
from functools import partial

import pytest

from ftcoord.engine.jobs import Call
from ftcoord.engine.layout import Worker
from ftcoord.engine.placement import Capacity
from ftcoord.engine.replica_policy import ReplicaPolicy
from ftcoord.errors import ResourceExhausted
from tests.engine.script import Script
from tests.engine.simulation import placer_of


def running(s):
    return [scheduler.running_sequences for scheduler in s.engine.schedulers.values()]


def test_a_number_of_replicas_is_a_demand_at_the_start_and_then_a_wish():
    s = Script(stages=2, replicas=2)
    for name in "abc":
        s.join(name)
    assert s.control.reason.startswith("3 of 4 workers are here")
    s.join("d")
    s.answer()
    assert s.serving() == ["ac", "bd"]
    s.said()
    s.lose("c")
    s.answer()
    assert s.serving() == ["a", "bd"]
    s.join("e")
    s.answer()
    assert s.serving() == ["ae", "bd"]
    assert not [line for line in s.said() if line[-1] in "bd"]


def test_auto_makes_as_many_as_fit_each_on_as_few_workers_as_hold_the_context():
    s = Script(stages="auto", replicas="auto")
    for name in "abcde":
        s.join(name, s.memory_for(blocks=256, layers=range(4)) + 100)
    s.join("big")
    s.wait(1)
    s.answer()
    assert sorted(map(len, s.serving())) == [2, 2, len("big")]
    assert s.engine.max_context == 4096


def test_a_number_shares_out_the_workers_again_when_a_whole_replica_is_lost():
    s = Script("abcd", stages="auto", replicas=2)
    first, second = s.serving()
    for name in second:
        s.lose(name)
    s.answer()
    assert sorted(s.serving()) == sorted(first)


def test_the_replicas_that_are_chosen_cannot_be_bettered_at_once():
    policy, rng = ReplicaPolicy(placer_of("plain", 40), "auto", 2), random.Random(0)
    choose = partial(policy.choose, linked=lambda *_: True, strict=False)
    for _ in range(50):
        speeds = rng.choices([1e5, 1e6, 1e9], [3, 3, 1], k=7)
        workers = [Worker(f"w{n}", Capacity(1 << 30, each, each)) for n, each in enumerate(speeds)]
        chosen = choose(workers, current=choose(workers[:-1], current=[]))
        assert choose(workers, current=chosen) == chosen, speeds


def test_a_small_worker_does_not_shrink_the_context_of_all():
    s = Script("ab", replicas=2)
    s.lose("b")
    s.join("small", s.memory_for(blocks=20))
    s.answer()
    assert (s.serving(), s.engine.max_context) == (["a"], 4096)


def test_the_start_says_once_what_replicas_would_gain():
    s = Script("abc", stages="auto")
    s.join("d")
    s.wait(1)
    (advice,) = [event for event in s.events if "replicas: auto" in event]
    assert "would make 3 pipelines" in advice


def test_a_request_goes_to_the_idle_replica_however_busy_a_third_is():
    s = Script("abc", replicas=3, max_running=32)
    system = list(range(200))
    s.submit([7] * 20, 500)
    s.submit(system, 500)
    s.compute(most=20)
    for n in range(3):
        s.submit([*system, n], 500)
        s.compute(most=20)
    assert running(s) == [1, 4, 0]
    s.submit([9] * 20, 500)
    s.compute(most=20)
    assert running(s) == [1, 4, 1]


def test_a_lost_replicas_jobs_go_on_at_once_on_another():
    s = Script("ab", replicas=2)
    streams = [s.submit([n] * 20, 50) for n in range(6)]
    s.compute(most=20)
    assert running(s) == [3, 3]
    s.lose("a")
    s.compute()
    assert [heard.tokens for heard in streams] == [50] * 6
    assert s.said() == []


def test_a_shared_system_prompt_does_not_keep_a_replica_idle():
    s = Script("ab", replicas=2, max_running=32)
    system = list(range(200))
    s.submit(system)
    s.compute()
    for n in range(16):
        s.submit([*system, n], 500)
        s.compute(most=2)
    s.compute(most=100)
    assert min(running(s)) >= 4


def hit_rate(workers, clients):
    """Each conversation takes its next turn some time after its last has ended."""
    rng, s = random.Random(0), Script(workers, replicas=len(workers), max_running=32)
    histories = [[client] * 40 for client in range(clients)]
    last, turns, asked = [None] * clients, [], 0
    while len(turns) < 12 * clients:
        for client, history in enumerate(histories):
            if (
                (not last[client] or last[client].finished)
                and rng.random() < 0.2
                and s.engine.queued < 4
            ):
                history += [rng.randrange(1000) for _ in range(30)]
                last[client] = s.submit(history[:], new_tokens := rng.randint(5, 40))
                turns.append(last[client])
                asked += len(history)
                history += [2] * new_tokens
        s.compute(most=len(workers))
    s.compute()
    return sum(heard.cached for heard in turns) / asked


@pytest.mark.parametrize("clients", [2, 5, 8, 24])
def test_conversations_keep_their_prefix_cache_on_two_replicas(clients):
    assert hit_rate("ab", clients) >= 0.95 * hit_rate("a", clients) > 0.7


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_call_with_many_prompts_and_outputs_neither_fills_the_queue_nor_the_batch(replicas):
    s, call = Script("ab", replicas=replicas), Call()
    greedy = [s.submit([n] * 5, 300, call, n=8) for n in range(16)]
    s.compute(most=20)
    assert s.engine.queued > 4 and s.engine.running == 8 * replicas
    others = [s.submit() for _ in range(3)]
    s.compute(most=20)
    assert all(heard.finished for heard in others)
    assert not any(heard.finished for heard in greedy)
    s.compute(most=10**6)
    assert [heard.tokens for heard in greedy] == [2400] * 16


def test_the_queue_is_full_at_max_queued_calls():
    s = Script("a", max_running=1)
    for _ in range(5):
        s.submit()
    with pytest.raises(ResourceExhausted, match="max_queued is 4"):
        s.submit()


@pytest.mark.parametrize("how", ["drain", "crash"])
def test_a_long_request_waits_for_the_replica_that_will_hold_it_while_others_go_on(how):
    s = Script("ab", replicas=2)
    long = s.submit(prompt=3500)
    s.lose("b")
    s.join("small", s.memory_for(blocks=150))
    s.answer()
    s.join("c")
    if how == "drain":
        s.leave("a", insist=False)
    else:
        s.lose("a")
    short = s.submit()
    s.compute(most=3)
    assert not (long.error or short.error)
    s.answer()
    s.compute()
    assert (long.finished, short.finished, sorted(s.serving())) == (1, 1, ["c", "small"])


def test_a_tiny_worker_does_not_lengthen_a_pipeline_at_the_cost_of_its_context():
    s = Script("ab", stages=2)
    s.lose("b")
    s.join("tiny", s.memory_for(blocks=20, layers=range(1)))
    s.answer()
    assert (s.serving(), s.engine.max_context) == (["a"], 4096)


def test_workers_that_join_one_by_one_make_replicas_of_the_stated_length():
    s = Script(stages=2, replicas="auto")
    for name in "abcdef":
        s.join(name)
        s.answer()
    assert s.serving() == ["ab", "cd", "ef"]
