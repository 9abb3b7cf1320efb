"""Workers on a real Ray cluster, in a network of the test's own."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from ftcoord.cluster.ray_driver import resources_for
from ftcoord.config import RayConfig
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import BIN, Cluster, Daemon, wait_for
from tests.support.network import HUB, Host, in_own_network

PROMPT = [3, 1, 4]
RAY = {"RAY_AUTH_TOKEN": "rays-own-secret", "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/run"}


class Node(Daemon):
    """A `ray start` with one CPU, so that it has room for one worker."""

    def __init__(self, folder, address, head, prefix=()):
        command = [*prefix, BIN / "ray", "start", "--block", f"--node-ip-address={address}"]
        command += ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000"]
        env = RAY | {"HOME": str(folder), "PYTHONUNBUFFERED": "1"}
        if address == head:
            command += ["--head", "--include-dashboard=false"]
            # Without these two, a head asks which cloud it is in, and seeks a route to the world.
            (folder / "ray_bootstrap_config.yaml").write_text("{}")
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        else:
            command += [f"--address={head}:6379"]
        super().__init__(command, folder / f"ray-{address}.log", env)

    def wait_started(self):
        wait_for(lambda: "Ray runtime started" in self.log or self.poll(), lambda: self.log)
        assert self.poll() is None, self.log

    def workers(self):
        found = []
        for process in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.cmdline()[1:3] == ["-m", "ftworker"]:
                    found.append(process)
        return found

    def end(self):
        if self.poll() is None:
            for process in psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        super().end()


@contextmanager
def ray_cluster(folder, head):
    """Yield the head, and a function that adds a node."""
    nodes = []

    def add(address, prefix=()):
        nodes.append(Node(folder, address, head, prefix))
        nodes[-1].wait_started()
        return nodes[-1]

    try:
        yield add(head), add
    finally:
        for node in nodes:
            node.end()


def check_answer(cluster, model):
    tokens = cluster.generate(PROMPT, max_new_tokens=12).token_ids
    assert list(tokens) == reference_greedy(model, PROMPT, 12)[0]


def refusal(folder, model, ray, **env):
    with Cluster(folder, model, wait=False, ray=ray, env=RAY | env) as cluster:
        assert cluster.coordinator.wait(120) == 2, cluster.coordinator.log
        return cluster.coordinator.log


@pytest.mark.slow
@in_own_network
def test_ray_places_the_workers_restores_one_and_ends_them(tmp_path, tiny_llama):
    ray = {"address": "127.0.0.2:6379", "workers": 2}
    with ray_cluster(tmp_path, "127.0.0.2") as (head, add_node):
        nodes = [head, add_node("127.0.0.3")]
        with Cluster(
            tmp_path, tiny_llama, stages=2, ray=ray, env=RAY, cluster_token="a-secret"
        ) as cluster:
            before = cluster.wait_ready(stages=2)
            check_answer(cluster, tiny_llama)
            [victim], [bystander] = (node.workers() for node in nodes)
            assert "a-secret" not in " ".join(victim.cmdline())

            victim.kill()
            cluster.wait_until(lambda status: status.failovers > before.failovers)
            cluster.wait_ready(stages=2)
            check_answer(cluster, tiny_llama)
            assert nodes[1].workers() == [bystander]
            wait_for(lambda: "ftworker: joining" in cluster.coordinator.log, "the workers' logs")

            # Another coordinator's worker gets as far as its error only if a drain frees a CPU.
            cluster.drain("ray0")
            log = refusal(tmp_path / "other", tiny_llama, ray | {"workers": 1}, FT_KERNELS="abacus")
            assert "ftcoord: error: worker ray0" in log and "abacus" in log
            assert [worker.name for worker in cluster.status().workers] == ["ray1"]

            cluster.coordinator.send_signal(signal.SIGKILL)
            wait_for(lambda: not any(node.workers() for node in nodes), "the workers to end")

        log = refusal(tmp_path / "stranger", tiny_llama, ray, RAY_AUTH_TOKEN="a-typo")
        assert "ftcoord: error: cannot join Ray" in log


@pytest.mark.slow
@in_own_network
def test_a_worker_moves_when_its_node_is_lost(tmp_path, tiny_llama):
    first, second = Host(1), Host(2)
    ray = {"workers": 2}
    with ray_cluster(tmp_path, HUB) as (_, add_node):
        doomed = add_node(first.address, first.prefix(hiding=tiny_llama))
        assert "set cluster_listen" in refusal(tmp_path / "loopback", tiny_llama, ray)

        settings = {"cluster_listen": "0.0.0.0:8100", "cluster_token": "a-secret"}
        with Cluster(tmp_path, tiny_llama, stages=2, ray=ray, env=RAY, **settings) as cluster:

            def hosts(status):
                return {worker.address.partition(":")[0] for worker in status.workers}

            assert hosts(cluster.wait_ready(stages=2)) == {HUB, first.address}
            doomed.end()
            add_node(second.address, second.prefix(hiding=tiny_llama))
            cluster.wait_until(lambda status: hosts(status) == {HUB, second.address})
            cluster.wait_ready(stages=2)
            check_answer(cluster, tiny_llama)


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({"workers": 2}, [{"CPU": 8}, {"CPU": 64, "GPU": 2}], {"GPU": 1, "CPU": 1}),
        ({"workers": 2, "cpus": 4}, [{"CPU": 64, "GPU": 2}], {"GPU": 1, "CPU": 4}),
        ({"workers": 2, "device": "gpu"}, [{"CPU": 8}], {"GPU": 1, "CPU": 1}),
        ({"workers": 2, "device": "cpu"}, [{"CPU": 64, "GPU": 2}], {"CPU": 32}),
        ({"workers": 3}, [{"CPU": 16}, {"CPU": 6}, {}], {"CPU": 6}),
        ({"workers": 5}, [{"CPU": 2}], {"CPU": 1}),
    ],
)
def test_a_worker_reserves_a_gpu_or_its_share_of_the_cpus(settings, nodes, expected):
    assert resources_for(RayConfig(**settings), nodes) == expected


def test_the_coordinator_does_not_import_ray():
    code = "import sys, ftcoord.cli; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
