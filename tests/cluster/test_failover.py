"""A stream outlives a worker: the client sees a pause, and not one different bit."""

import itertools
import signal

import grpc
import pytest

from tests.support.cluster import Cluster
from tests.support.faulty_worker import Faults
from tests.support.streams import LiveStreams, together, transcript, varied_requests

REQUESTS = varied_requests()


class Fleet:
    """Three stages and a spare, all of whose faults can be switched."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.faults, self._names = {}, (f"w{number}" for number in itertools.count())
        self.mend()
        self.expected = together(cluster, REQUESTS)

    def mend(self):
        """A worker that has failed makes way for one of another name, which has no record."""
        failed = events(self.cluster.status()) if self.faults else ""
        for name in list(self.faults):
            self.faults[name].clear()
            process = self.cluster.workers[name]
            if process.poll() is not None or f"lost {name}:" in failed:
                process.end()
                del self.faults[name]
        for name in itertools.islice(self._names, 4 - len(self.faults)):
            self.faults[name] = Faults(self.cluster, name)
        self.cluster.wait_until(lambda status: {w.name for w in status.workers} == {*self.faults})
        self.cluster.wait_ready(stages=3)

    def name(self, stage):
        return self.cluster.stages()[stage].name

    def arm(self, fault, content=""):
        for faults in self.faults.values():
            faults.arm(fault, content)

    def survive(self, disturb):
        """Disturb 16 live streams, check them, and return the status afterwards."""
        self.arm("slow")
        streams = LiveStreams(self.cluster, REQUESTS)
        before = self.cluster.status()
        disturb()
        self.cluster.wait_until(lambda status: status.ready and status.epoch > before.epoch)
        for faults in self.faults.values():
            (faults.folder / "slow").unlink()
        assert streams.finish() == self.expected
        return self.cluster.wait_clean()


@pytest.fixture(scope="module")
def standing(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("failover")
    with Cluster(folder, tiny_llama, stages=3, failure_timeout_s=2, wait=False) as cluster:
        yield Fleet(cluster)


@pytest.fixture
def fleet(standing):
    standing.mend()
    return standing


def events(status):
    return "\n".join(event.text for event in status.events)


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_spare_takes_over_a_stage(fleet, stage, number):
    before = fleet.cluster.status()
    victim, spare = before.workers[stage].name, before.workers[3].name
    after = fleet.survive(lambda: fleet.cluster.workers[victim].send_signal(number))
    assert after.failovers > before.failovers
    expected = [spare if worker.name == victim else worker.name for worker in before.workers[:3]]
    assert [worker.name for worker in after.workers] == expected


def test_a_worker_that_was_paused_rejoins_unaided(fleet):
    process = fleet.cluster.workers[fleet.name(1)]
    fleet.survive(lambda: process.send_signal(signal.SIGSTOP))
    process.send_signal(signal.SIGCONT)
    fleet.cluster.wait_until(lambda status: len(status.workers) == 4)
    assert process.poll() is None


def test_the_survivors_share_the_layers_when_no_spare_is_left(fleet):
    victims = [fleet.cluster.workers[fleet.name(stage)] for stage in (0, 2)]
    fleet.survive(lambda: [victim.kill() for victim in victims])
    stages = fleet.cluster.wait_ready(stages=2).workers
    assert sum(stage.layer_count for stage in stages) == 4


def test_a_step_that_is_stuck_while_the_heartbeat_goes_on(fleet):
    name = fleet.name(1)
    status = fleet.survive(lambda: fleet.faults[name].arm("hold"))
    assert f"lost {name}: a step has been stuck" in events(status)
    assert fleet.cluster.workers[name].wait() == 1  # so that its supervisor restarts it


def test_a_device_error(fleet):
    name = fleet.name(2)
    status = fleet.survive(lambda: fleet.faults[name].arm("error"))
    assert f"lost {name}: RuntimeError: an illegal memory access" in events(status)


@pytest.mark.parametrize("how", ["drain", "SIGTERM"])
def test_a_worker_is_taken_out_with_no_failure(fleet, how):
    name, failovers = fleet.name(1), fleet.cluster.status().failovers
    process = fleet.cluster.workers[name]
    status = fleet.survive(
        process.terminate if how == "SIGTERM" else lambda: fleet.cluster.drain(name)
    )
    assert process.wait() == 0
    assert status.failovers == failovers


def test_beams_several_outputs_and_scored_prompts_survive(fleet):
    cluster, prompt = fleet.cluster, list(range(40, 100))
    seeded = {"temperature": 1, "seed": 3, "presence_penalty": 0.5, "bad_words": [{"ids": [7]}]}
    requests = [
        {"prompt": prompt, "max_new_tokens": 60, "beam_width": 3, "n": 3, "sampling": {}},
        {
            "prompt": prompt,
            "max_new_tokens": 60,
            "n": 3,
            "sampling": seeded,
            "prompt_logprobs": True,
        },
    ]
    expected = together(cluster, requests)
    fleet.arm("slow")
    streams = [cluster.stream(**request) for request in requests]
    cluster.wait_until(lambda status: status.running == 6)
    cluster.workers[fleet.name(2)].kill()
    for faults in fleet.faults.values():
        faults.clear()
    assert [transcript(stream) for stream in streams] == expected
    cluster.wait_clean()


@pytest.mark.slow
def test_a_request_that_keeps_crashing_a_stage_fails_alone(fleet):
    cluster, poison = fleet.cluster, 519
    innocent = [
        (request, expected)
        for request, expected in zip(REQUESTS, fleet.expected, strict=True)
        if poison not in dict(expected[0][1])
    ]
    fleet.arm("poison", str(poison))
    fleet.arm("slow")
    streams = LiveStreams(cluster, [request for request, _ in innocent])
    guilty = cluster.stream([1, 2, poison], max_new_tokens=5)

    def supervise(_):
        for name in list(fleet.faults):
            if cluster.workers[name].poll() is not None:
                fleet.faults[name] = Faults(cluster, name)
                fleet.faults[name].arm("poison", str(poison))
        return guilty.done()

    cluster.wait_until(supervise)
    assert guilty.code() == grpc.StatusCode.INTERNAL
    assert "crashed a stage" in guilty.details()
    fleet.mend()
    assert streams.finish() == [expected for _, expected in innocent]
