"""Across network namespaces, with workers that cannot see the coordinator's files."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

import ftclient
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import BIN, Cluster, Daemon
from tests.support.faulty_worker import Faults
from tests.support.network import HUB, Host, in_own_network
from tests.support.streams import LiveStreams, together, varied_requests

CONFIGS = Path(__file__).parents[2] / "cluster_configs"


@pytest.mark.slow
@in_own_network
def test_the_readmes_recipe_for_several_hosts(tmp_path, tiny_llama):
    secret = {"FT_CLUSTER_TOKEN": "a-secret"}
    hosts = [Host(1), Host(2)]
    with ExitStack() as stack:
        for host in hosts:
            command = [*host.prefix(hiding=tiny_llama), BIN / "ftworker", "--cpu"]
            env = {"FT_COORDINATOR": f"{HUB}:8100", "XDG_CACHE_HOME": str(tmp_path / host.name)}
            stack.callback(Daemon(command, tmp_path / f"{host.name}.log", secret | env).end)
        config = ["--config", CONFIGS / "two-hosts.yaml", "--set", f"model={tiny_llama}"]
        stack.callback(Daemon([BIN / "ftcoord", *config], tmp_path / "coordinator.log", secret).end)

        status = [BIN / "ftctl", "status", "--wait", "--json"]
        workers = json.loads(subprocess.check_output(status, timeout=120))["workers"]
        assert {w["address"] for w in workers} == {f"{host.address}:8101" for host in hosts}
        client = stack.enter_context(ftclient.Client())
        output = client.generate([3, 1, 4], max_new_tokens=12, ignore_eos=True).outputs[0]
        assert list(output.token_ids) == reference_greedy(tiny_llama, [3, 1, 4], 12)[0]
        assert all(worker.weight_bytes_received for worker in client.status().workers)


@pytest.mark.slow
@in_own_network
def test_streams_outlive_a_partition(tmp_path, tiny_llama):
    requests, hosts = varied_requests(), {name: Host(n) for n, name in enumerate("abcd")}
    settings = {"cluster_listen": f"{HUB}:8100", "cluster_token": "t", "failure_timeout_s": 2}
    with Cluster(tmp_path, tiny_llama, stages=3, wait=False, **settings) as cluster:
        faults = [
            Faults(cluster, name, f"--listen={host.address}:8101", prefix=host.prefix(tiny_llama))
            for name, host in hosts.items()
        ]
        cluster.wait_ready()
        expected = together(cluster, requests)

        for stage, only_from in [(0, None), (1, None), (2, None), (0, 1), (2, 1)]:
            cluster.wait_until(lambda status: len(status.workers) == 4)
            before = cluster.wait_ready(stages=3)
            names = [worker.name for worker in before.workers]
            for each in faults:
                each.arm("slow")
            streams = LiveStreams(cluster, requests)
            victim = hosts[names[stage]]
            victim.cut_off(*([hosts[names[only_from]].address] if only_from else []))
            during = cluster.wait_until(lambda s, old=before: s.ready and s.epoch > old.epoch)
            for each in faults:
                each.clear()
            assert streams.finish() == expected
            assert during.failovers > before.failovers
            assert len(cluster.wait_clean().workers) == (4 if only_from else 3)
            if only_from:
                assert any("the link from" in event.text for event in during.events)
            victim.reconnect()
