"""A coordinator is killed, frozen or rivalled, and a standby carries on with its workers."""

import asyncio
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import ftclient
from ftcluster import network
from tests.api.support import HELLO, WEATHER, call, chat_checkpoint, ftctl, no_thinking
from tests.cluster.test_members import healthy
from tests.support.answers import joined
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import wait_for
from tests.support.faulty_worker import Faults
from tests.support.standby import Pair

DRAWN = {"temperature": 1.0, "logprobs": True, "max_new_tokens": 40, "request_id": "mine"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def requests(model):
    import transformers

    plain = no_thinking(transformers.AutoTokenizer.from_pretrained(model))
    endless = DRAWN | {"ignore_eos": True}
    return [
        ("the end", endless | {"frequency_penalty": 0.5, "stop": ["e?", "t!"]}),
        ("the start", endless | {"n": 3, "prompt_logprobs": True}),
        ("a", DRAWN | {"regex": "[a-c]{200}"}),
        (HELLO, DRAWN | {"tools": [WEATHER], "tool_choice": "required", "logit_bias": plain}),
    ]


@pytest.fixture(scope="module")
def started(tmp_path_factory, model):
    """Two stages and a spare. A worker dies if it reads any weight after the first plan."""
    settings = {"stages": 2, "failure_timeout_s": 2, "kv_cache_tokens": 2048}
    with Pair(tmp_path_factory.mktemp("pair"), model, **settings) as pair:
        first = pair.clusters[0]
        pair.faults = [Faults(first, name, pair.flag) for name in "abc"]
        first.wait_until(lambda s: s.ready and [w.load_progress for w in s.workers] == [1] * 3)
        for faults in pair.faults:
            faults.arm("load")
        yield pair


@pytest.fixture
def pair(started):
    started.wait_open()
    started.roles()[0].wait_until(lambda status: len(status.workers) == 3)
    return started


@pytest.fixture
def client(pair):
    with ftclient.Client(pair.address, timeout_s=120) as client:
        yield client


def hold(pair, holding=True):
    for faults in pair.faults:
        (faults.folder / "slow").unlink(missing_ok=True)
        if holding:
            faults.arm("slow", "0.05")


def undisturbed(client, requests, answers):
    """What the same requests get with no failure, given the seeds that the answers name."""
    return [
        joined(client.stream(prompt, seed=answer.seed, **settings))
        for (prompt, settings), answer in zip(requests, answers, strict=True)
    ]


def across(pair, client, requests, disturb):
    """The answers of streams that are under way when something happens."""
    hold(pair)
    streams = [client.stream(prompt, **settings) for prompt, settings in requests]
    firsts = [next(stream) for stream in streams]
    assert client.status().running >= len(requests)
    disturb()
    hold(pair, False)
    return [joined([first, *rest]) for first, rest in zip(firsts, streams, strict=True)]


def placed(status):
    return [(w.name, w.first_layer, w.layer_count) for w in status.workers if w.layer_count]


def test_streams_outlive_a_killed_coordinator_and_so_do_weights_and_kv(pair, client, requests):
    active, standby = pair.roles()
    assert (healthy(standby), healthy(standby, "liveness")) == (False, True)
    assert (healthy(active, "workers"), healthy(standby, "workers")) == (True, False)
    assert (call(active, "GET", "/health")[0], call(standby, "GET", "/health")[0]) == (200, 503)
    before, prompt = client.status(), list(range(100))
    cached = client.generate(prompt, seed=1, **DRAWN)

    answers = across(pair, client, requests, active.coordinator.end)
    assert standby.status().tokens_generated > 0
    assert answers == undisturbed(client, requests, answers)
    again = client.generate(prompt, seed=1, **DRAWN)
    assert (again.usage.cached_tokens, again.outputs) == (96, cached.outputs)
    after = client.status()
    assert placed(after) == placed(before)
    assert after.epoch > before.epoch
    assert healthy(standby) and call(standby, "GET", "/health")[0] == 200


@pytest.mark.slow
def test_the_async_client_and_unary_calls_follow_a_frozen_coordinators_workers(
    pair, client, requests
):
    active, standby = pair.roles()
    prompt, settings = requests[0]

    async def main():
        async with ftclient.AsyncClient(pair.address, timeout_s=120) as aio:
            hold(pair)
            stream = aio.stream(prompt, **settings)
            first = await anext(stream)
            whole = asyncio.create_task(aio.generate(prompt, **settings))
            await asyncio.to_thread(active.wait_until, lambda status: status.running == 2)
            active.coordinator.send_signal(signal.SIGSTOP)
            hold(pair, False)
            return [joined([first, *[each async for each in stream]]), joined([await whole])]

    try:
        answers = asyncio.run(main())
        assert answers == undisturbed(client, [requests[0]] * 2, answers)
        assert json.loads(ftctl(pair, "status", "--json").stdout)["ready"]
    finally:
        active.coordinator.send_signal(signal.SIGCONT)
    assert pair.roles()[0] is standby


@pytest.mark.slow
def test_with_one_address_a_keepalive_ends_a_stream_whose_coordinator_froze(pair, monkeypatch):
    keepalive = network.keepalive
    monkeypatch.setattr(network, "keepalive", lambda _, patient: keepalive(1, patient))
    active, _ = pair.roles()
    hold(pair)
    with ftclient.Client(active.address, timeout_s=30) as client:
        stream = client.stream("a", max_new_tokens=400, ignore_eos=True)
        next(stream)
        active.coordinator.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(ftclient.Error, match="ping timeout") as raised:
                list(stream)
        finally:
            active.coordinator.end()
            hold(pair, False)
    assert raised.value.code == grpc.StatusCode.UNAVAILABLE


@pytest.mark.slow
def test_a_coordinator_that_wakes_does_no_harm_and_can_take_over_again(pair, client, requests):
    for _ in range(2):  # by the second turn, each has lost every worker more than once
        active, standby = pair.roles()
        active.coordinator.send_signal(signal.SIGSTOP)
        try:
            before = standby.wait_until(lambda s: s.ready and len(s.workers) == 3)

            def wake(active=active):
                active.coordinator.send_signal(signal.SIGCONT)
                active.wait_until(lambda status: not status.workers)

            answers = across(pair, client, requests, wake)
        finally:
            active.coordinator.send_signal(signal.SIGCONT)
        assert answers == undisturbed(client, requests, answers)
        after = standby.status()
        assert (after.epoch, after.failovers) == (before.epoch, before.failovers)
        assert len(placed(after)) == 2
        wait_for(lambda active=active: not healthy(active))


@pytest.mark.slow
def test_ftctl_and_a_new_worker_find_the_standby_though_the_first_is_back(pair):
    first, standby = pair.clusters
    if pair.roles()[0] is first:
        first.coordinator.end()
        standby.wait_ready()
        pair.wait_open()
    pair.start_worker("late")
    standby.wait_until(lambda status: len(status.workers) == 4)
    assert "late" in ftctl(pair, "status", "--wait").stdout
    for command in (["generate", "a"], ["chat"]):
        assert ftctl(pair, *command, "--max-new-tokens=2", stdin="hello\n").returncode == 0
    assert ftctl(pair, "drain", "late").returncode == 0
    assert first.workers["late"].wait() == 0


@pytest.mark.slow
def test_split_workers_come_together_and_a_short_pipeline_is_taken_over(tmp_path, tiny_llama):
    with Pair(tmp_path, tiny_llama, stages=2, failure_timeout_s=2) as pair:
        first, standby = pair.clusters
        first.coordinator.end()
        pair.start_worker("early")
        standby.wait_until(lambda status: status.workers)
        with ftclient.Client(pair.address) as client, ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(client.generate, [1], max_new_tokens=2, ignore_eos=True)
            pair.wait_open()
            pair.start_worker("late")
            assert len(waiting.result().outputs[0].token_ids) == 2
        assert pair.roles()[0] is first

        first.workers["late"].end()
        first.wait_ready(stages=1)
        first.coordinator.end()
        standby.wait_ready(stages=1)


@pytest.mark.slow
def test_of_two_pipelines_the_later_ends_its_requests_and_gives_up_its_workers(
    tmp_path, tiny_llama
):
    with Pair(tmp_path, tiny_llama, stages=1, failure_timeout_s=2) as pair:
        first, standby = pair.clusters
        first.coordinator.end()
        faults = Faults(first, "moves", pair.flag)
        standby.wait_ready()
        faults.arm("slow", "0.05")
        stream = standby.stream([1, 2], max_new_tokens=1000)  # with one address
        next(stream)
        pair.wait_open()
        first.start_worker("stays")  # which knows only the first
        wait_for(lambda: "has a pipeline too" in first.workers["moves"].log)
        wait_for(lambda: not healthy(standby))
        assert standby.status().running == 1
        faults.clear()
        assert list(stream)[-1].usage.new_tokens == 1000
        first.wait_until(lambda status: len(status.workers) == 2)
        assert not standby.status().ready


@pytest.mark.slow
def test_streams_and_weights_carry_over_to_a_copy_of_the_model_and_not_to_another(
    tmp_path, tiny_llama
):
    copy = shutil.copytree(tiny_llama, tmp_path / "copy")
    other = tiny_checkpoint("llama", tmp_path / "other", seed=1)
    settings = {"stages": 1, "draft_model": tiny_llama, "env": {"FT_STREAM_WEIGHTS": "1"}}
    settings["standby"] = {"model": copy, "draft_model": copy}
    with Pair(tmp_path, tiny_llama, **settings) as pair:
        first, standby = pair.clusters
        pair.faults = [Faults(first, "only", pair.flag)]
        first.wait_ready()
        sent = first.counters().workers[0].weight_bytes_received
        assert sent
        pair.faults[0].arm("load")
        requests = [([1, 2], DRAWN | {"ignore_eos": True})]
        with ftclient.Client(pair.address, timeout_s=120) as client:
            answers = across(pair, client, requests, first.coordinator.end)
            assert answers == undisturbed(client, requests, answers)
            (worker,) = standby.status().workers
            assert worker.weight_bytes_received == sent

            pair.faults[0].clear()
            first.settings["model"] = other
            pair.wait_open()
            with pytest.raises(ftclient.Error, match="other weights") as raised:
                across(pair, client, requests, standby.coordinator.end)
        assert raised.value.code == grpc.StatusCode.FAILED_PRECONDITION
