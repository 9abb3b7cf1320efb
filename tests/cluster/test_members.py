"""Workers and coordinators come and go, and say what is wrong when they cannot."""

import os
import queue
import signal
import subprocess

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ftcluster import codec
from ftcluster.v1 import cluster_pb2, cluster_pb2_grpc
from ftcluster.v1.admin_pb2 import WORKER_STATE_DRAINING
from tests.support.cluster import BIN, Cluster, free_port, wait_for
from tests.support.faulty_worker import Faults
from tests.support.streams import LiveStreams, together, varied_requests

REQUESTS = varied_requests(count=4)


def healthy(cluster, service=""):
    check = health_pb2_grpc.HealthStub(cluster.channel).Check
    answer = check(health_pb2.HealthCheckRequest(service=service))
    return answer.status == health_pb2.HealthCheckResponse.SERVING


def refused(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value.code(), raised.value.details()


def test_with_its_only_worker_gone_a_cluster_is_unhealthy_waits_and_then_says_why(
    tmp_path, tiny_llama
):
    with Cluster(tmp_path, tiny_llama, stages=1, wait=False, failure_timeout_s=2) as cluster:
        cluster.wait_until(lambda status: "0 of 1" in status.reason)
        code, details = refused(lambda: cluster.generate([1], max_new_tokens=1))
        assert (code, details) == (grpc.StatusCode.UNAVAILABLE, cluster.status().reason)

        faults = Faults(cluster, "only")
        cluster.wait_ready()
        wait_for(lambda: healthy(cluster))
        expected = together(cluster, REQUESTS)
        code, details = refused(lambda: cluster.drain("only"))
        assert code == grpc.StatusCode.FAILED_PRECONDITION
        assert refused(lambda: cluster.drain("nobody"))[0] == grpc.StatusCode.NOT_FOUND

        faults.arm("slow")
        streams = LiveStreams(cluster, REQUESTS)
        cluster.workers["only"].send_signal(signal.SIGSTOP)
        wait_for(lambda: not healthy(cluster))
        assert healthy(cluster, "liveness")
        faults.clear()
        cluster.workers["only"].send_signal(signal.SIGCONT)
        assert streams.finish() == expected

        cluster.restart_coordinator(recovery_timeout_s=0.5)
        cluster.workers["only"].kill()
        wait_for(lambda: not healthy(cluster))
        code, details = refused(lambda: cluster.generate([1], max_new_tokens=1))
        assert code == grpc.StatusCode.UNAVAILABLE
        assert "lost only" in details and "0 of 1 workers are here" in details


@pytest.mark.slow
def test_sigterm_lets_running_requests_finish_on_either_daemon(tmp_path, tiny_llama):
    with Cluster(tmp_path, tiny_llama, stages=1, wait=False) as cluster:
        for daemon in ("worker", "coordinator"):
            faults = Faults(cluster, "only")
            cluster.wait_ready()
            expected = together(cluster, REQUESTS)
            process = cluster.workers["only"] if daemon == "worker" else cluster.coordinator
            faults.arm("slow")
            streams = LiveStreams(cluster, REQUESTS)
            process.terminate()
            cluster.wait_until(lambda s: not s.ready or s.workers[0].state == WORKER_STATE_DRAINING)
            faults.clear()
            assert streams.finish() == expected
            assert process.wait() == 0


@pytest.mark.slow
def test_a_worker_can_be_drained_as_soon_as_its_successor_has_joined(tmp_path, tiny_llama):
    with Cluster(tmp_path, tiny_llama, workers=1, stages="auto") as cluster:
        cluster.start_worker("successor")
        cluster.wait_until(lambda status: len(status.workers) == 2)
        cluster.drain("w0")
        assert [worker.name for worker in cluster.wait_ready().workers] == ["successor"]


@pytest.mark.slow
def test_workers_rejoin_a_restarted_coordinator_without_reloading(tmp_path, tiny_llama):
    with Cluster(tmp_path, tiny_llama, stages=2, wait=False) as cluster:
        # So slow that a second stage pays for its hop, and `auto` too chooses two.
        faults = [Faults(cluster, name, armed=["feeble"]) for name in "ab"]
        before = cluster.wait_ready()
        expected = together(cluster, REQUESTS)
        for each in faults:
            each.arm("load")
        for stages in (2, "auto"):
            after = cluster.restart_coordinator(stages=stages)
            assert after.epoch > before.epoch
            assert [w.name for w in after.workers] == [w.name for w in before.workers]
            assert together(cluster, REQUESTS) == expected


@pytest.mark.slow
def test_the_coordinator_restarts_its_local_workers_and_they_never_outlive_it(tmp_path, tiny_llama):
    with Cluster(tmp_path, tiny_llama, local_workers=2, stages=2) as cluster:
        assert len(cluster.stages()) == 2
        expected = together(cluster, REQUESTS)
        parent = psutil.Process(cluster.coordinator.pid)
        parent.children()[0].kill()
        cluster.wait_until(lambda status: status.failovers == 1)
        cluster.wait_ready(stages=2)
        assert together(cluster, REQUESTS) == expected

        children = parent.children()
        children[0].suspend()
        cluster.coordinator.end()
        wait_for(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_joins_and_ten_new_splits_in_mid_stream_change_no_output_and_leak_nothing(tmp_path):
    model, requests = "HuggingFaceTB/SmolLM2-135M-Instruct", varied_requests(2, new_tokens=200)
    with Cluster(tmp_path, model, wait=False, prefix_cache=False, speculation=False) as cluster:
        faults = Faults(cluster, "stays")
        cluster.wait_ready()
        expected = together(cluster, requests)
        stays = psutil.Process(cluster.workers["stays"].pid)
        before = stays.memory_info().rss
        faults.arm("slow")
        streams = LiveStreams(cluster, requests)
        for _ in range(5):
            cluster.start_worker("visits")
            cluster.wait_ready(stages=2)
            cluster.drain("visits")
            cluster.wait_ready(stages=1)
        assert cluster.status().running == 2
        faults.clear()
        assert streams.finish() == expected
        assert stays.memory_info().rss < before + (60 << 20)  # half a model is 135 MB


@pytest.mark.slow
def test_deaths_while_fetching_loading_and_warming_up_and_quick_restarts_leave_no_ghost(
    tmp_path, tiny_llama
):
    with Cluster(tmp_path, tiny_llama, workers=1, stages=2, wait=False) as cluster:
        for phase in ("fetch", "load", "warm-up", "fetch", "load"):
            Faults(cluster, "flaky", armed=[phase])
            assert cluster.workers["flaky"].wait() == -signal.SIGKILL
        cluster.start_worker("flaky")
        status = cluster.wait_ready(stages=1)  # once the demand for two is met, it is left out
        assert [(w.name, w.quarantine_s > 0) for w in status.workers] == [
            ("w0", False),
            ("flaky", True),
        ]
        assert len(cluster.generate([1, 2], max_new_tokens=3).token_ids) == 3


@pytest.fixture(scope="module")
def waiting(tmp_path_factory, tiny_llama):
    """One worker of two."""
    folder = tmp_path_factory.mktemp("waiting")
    with Cluster(folder, tiny_llama, workers=1, stages=2, wait=False) as cluster:
        cluster.wait_until(lambda status: "1 of 2" in status.reason)
        yield cluster


def test_a_cluster_that_lacks_a_worker_says_how_to_start_one(waiting):
    join = f"FT_COORDINATOR={waiting.settings['cluster_listen']} ftworker"
    reason = f"1 of 2 workers is here; start a worker with: {join}"
    assert waiting.status().reason == reason
    assert reason in waiting.coordinator.log


def test_an_unreachable_address_is_reported_by_naming_the_link(waiting):
    nowhere = f"127.0.0.1:{free_port()}"
    process = waiting.start_worker("hidden", f"--advertise={nowhere}", "--memory=64MiB")
    waiting.wait_until(lambda status: f"from w0 to hidden at {nowhere} is down" in status.reason)
    process.end()


def test_a_stage_with_little_memory_sets_the_context_and_one_too_small_says_by_how_much(waiting):
    waiting.start_worker("small", "--memory=100kB")
    waiting.wait_until(lambda status: "KiB more than" in status.reason)
    waiting.start_worker("small", "--memory=450kB")
    status = waiting.wait_ready(stages=2)
    assert 256 <= status.max_context == 16 * status.kv_blocks_total < 2048
    outputs = together(waiting, varied_requests())
    assert [len(output[0][1]) for output in outputs] == [120] * 16


@pytest.mark.slow
def test_two_workers_that_name_one_card_are_not_made_ranks(tmp_path, tiny_llama):
    settings = {"stages": 1, "tensor_parallel": 2, "failure_timeout_s": 600}
    offer = {"version": codec.VERSION, "device": "cuda:0", "card": "GPU-0", "memory_bytes": 1 << 30}
    offer |= {"address": f"127.0.0.1:{free_port()}", "bytes_per_s": 1e12, "flops_per_s": 1e14}
    with (
        Cluster(tmp_path, tiny_llama, wait=False, **settings) as cluster,
        grpc.insecure_channel(cluster.settings["cluster_listen"]) as channel,
    ):
        cluster.wait_until(lambda status: "0 of 2" in status.reason)
        join, calls = cluster_pb2_grpc.MembershipStub(channel).Join, []
        for name in "ab":
            messages = queue.SimpleQueue()
            messages.put(cluster_pb2.WorkerMessage(hello={"name": name, **offer}))
            calls.append(join(iter(messages.get, None)))
        cluster.wait_until(lambda status: "ranks need a GPU each" in status.reason)


def test_a_worker_of_another_protocol_is_refused(waiting):
    with grpc.insecure_channel(waiting.settings["cluster_listen"]) as channel:
        membership = cluster_pb2_grpc.MembershipStub(channel)
        version = cluster_pb2.Version(protocol=0, release="0.0.1")
        hello = cluster_pb2.WorkerMessage(hello={"version": version, "name": "old"})
        for call in (
            lambda: membership.Meet(version),
            lambda: list(membership.Join(iter([hello]))),
        ):
            code, details = refused(call)
            assert code == grpc.StatusCode.FAILED_PRECONDITION
            assert "this worker is ftcluster 0.0.1" in details


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("ftworker --cpu --name w0", "already named w0"),
        ("ftworker --cpu --listen {listen}", "cannot listen on {listen}: Address already in use"),
        ("ftworker --cpu --coordinator {listen}", "give the coordinator's cluster_listen"),
        ("ftworker --gpu 99", "--cpu"),
        ("ftworker --memory lots", "as in 8GiB"),
        ("ftworker --coordinator nowhere", "write HOST:PORT"),
        ("ftcoord --config {config}", "Address already in use"),
        ("ftcoord --config {config} {free} --set http={http}", "cannot listen on {http}"),
        ("ftcoord --config {config} {free} --set stages=5", "more than the model's 4 layers"),
        ("ftcoord --config {config} {free} --set tensor_parallel=3", "sizes that do: 1, 2"),
        ("ftcoord --config {config} {free} --set max_context=9999", "the model's limit (2048)"),
        ("ftcoord plan --config {config} --memory 100kB,100kB", "KiB more than"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_status_2(waiting, command, complaint):
    free = " ".join(f"--set {key}=127.0.0.1:0" for key in ("listen", "http", "cluster_listen"))
    values = waiting.settings | {"config": waiting.folder / "cluster.yaml", "free": free}
    program, *arguments = command.format_map(values).split()
    env = os.environ | {"FT_COORDINATOR": values["cluster_listen"]}
    done = subprocess.run([BIN / program, *arguments], capture_output=True, text=True, env=env)
    assert done.returncode == 2
    assert complaint.format_map(values) in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
