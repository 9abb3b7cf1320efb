"""The daemons' own ports: who gets in, what gets through, and how long silence is borne."""

import signal
import time
from array import array

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ftcluster import codec, network
from ftcluster.network import Address
from ftcluster.security import Tls
from ftcluster.steps import Row, Step
from ftcluster.v1 import cluster_pb2, weights_pb2
from ftworker.hops import STEPS
from ftworker.links import Dialer
from tests.support.certificates import self_signed
from tests.support.checkpoints import reference_greedy, tiny_checkpoint
from tests.support.cluster import Cluster
from tests.support.faulty_worker import Faults
from tests.support.streams import outcome

KEY, TOKEN = "client-key-31c4", "cluster-token-77ab"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("links")
    locks = {"api_keys": [KEY], "cluster_token": TOKEN, "tls": self_signed(folder)}
    settings = {"stages": 2, "failure_timeout_s": 2, "env": {"FT_STREAM_WEIGHTS": "1"}}
    with Cluster(folder, tiny_llama, wait=False, **locks, **settings) as cluster:
        cluster.faults = [Faults(cluster, name) for name in "ab"]
        cluster.wait_ready()
        yield cluster


def connect(cluster, address, timeout_s=60):
    tls = Tls(ca=cluster.settings["tls"]["ca"])
    return network.open_channel(Address.parse(address), tls, timeout_s)


def link_to(cluster, worker, token=TOKEN):
    dialer = Dialer("test", "127.0.0.1", token, Tls(ca=cluster.settings["tls"]["ca"]), 60)
    return dialer.connect(cluster_pb2.Peer(name=worker.name, address=worker.address), STEPS)


def ports(cluster):
    return [cluster.settings["cluster_listen"], *(w.address for w in cluster.status().workers)]


def test_every_internal_method_refuses_all_but_the_token_on_every_port(cluster):
    files = cluster_pb2.DESCRIPTOR, weights_pb2.DESCRIPTOR
    services = [service for file in files for service in file.services_by_name.values()]
    for method in [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]:
        served = False
        for address in ports(cluster):
            with connect(cluster, address) as channel:
                for secret in (None, KEY, TOKEN[:-1], TOKEN + "x"):
                    assert outcome(channel, method, secret) == grpc.StatusCode.UNAUTHENTICATED
                code = outcome(channel, method, TOKEN)
                assert code != grpc.StatusCode.UNAUTHENTICATED
                served |= code != grpc.StatusCode.UNIMPLEMENTED
        assert served, method
        assert outcome(cluster.channel, method, KEY) == grpc.StatusCode.UNIMPLEMENTED


def test_a_worker_takes_steps_only_with_the_token(cluster):
    for secret in (None, KEY, TOKEN[:-1], TOKEN + "x"):
        with pytest.raises(ConnectionError, match="missing or wrong cluster token"):
            link_to(cluster, cluster.stages()[1], secret)


def test_a_workers_health_check_is_open(cluster):
    with connect(cluster, cluster.stages()[0].address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_no_port_answers_without_tls(cluster):
    for address in ports(cluster):
        with network.open_channel(Address.parse(address), None) as channel:
            code = outcome(channel, "/grpc.health.v1.Health/Check", TOKEN)
        assert code == grpc.StatusCode.UNAVAILABLE


def test_a_worker_with_a_clients_key_is_turned_away(cluster):
    stranger = cluster.start_worker("stranger", env={"FT_CLUSTER_TOKEN": KEY})
    assert stranger.wait() == 2
    assert "missing or wrong cluster token" in stranger.log
    assert len(cluster.status().workers) == 2


def test_no_secret_or_prompt_reaches_a_log(cluster):
    private = "my diagnosis is quixotic"
    output = cluster.generate(private, max_new_tokens=30, request_id="traceable")
    with pytest.raises(grpc.RpcError):
        cluster.generate(private, max_new_tokens=10**6, stopping={"stop": [private]})
    logs = "".join(daemon.log for daemon in [cluster.coordinator, *cluster.workers.values()])
    assert "traceable" in logs
    assert not [text for text in (KEY, TOKEN, "quixotic", output.text) if text in logs]


def test_a_malformed_step_is_refused_and_the_pipeline_goes_on(cluster):
    before = cluster.status()
    expected = cluster.generate([1, 2, 3], max_new_tokens=5)
    stray = Row(1, 0, array("i", [1]), array("i", [before.kv_blocks_total]))
    message = codec.encode_step(Step(before.epoch, 1, [stray]))
    with link_to(cluster, before.workers[0]) as connection:
        connection.send(message.SerializeToString())
        with pytest.raises(ConnectionError, match="a block outside the KV cache"):
            connection.receive()
    assert cluster.generate([1, 2, 3], max_new_tokens=5) == expected
    assert cluster.status().epoch == before.epoch


def test_a_step_longer_than_the_failure_timeout_is_no_failure(cluster):
    before = cluster.status()
    cluster.faults[0].arm("slow", "1.5")  # for each of its two layers
    assert len(cluster.generate([4, 5], max_new_tokens=1).token_ids) == 1
    cluster.faults[0].clear()
    assert cluster.status().epoch == before.epoch


@pytest.mark.slow
def test_quiet_links_survive_their_keepalive(cluster):
    before = cluster.status()
    time.sleep(12)  # some two dozen pings: gRPC's defaults hang up on the third
    assert len(cluster.generate([4, 5], max_new_tokens=3).token_ids) == 3
    assert cluster.status().epoch == before.epoch


def test_keepalive_ends_a_call_to_a_frozen_peer(cluster):
    """With only the documented options, the call would reach its deadline first."""
    worker = cluster.stages()[1]
    with connect(cluster, worker.address, timeout_s=1) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch
        answers = watch(health_pb2.HealthCheckRequest(), timeout=45)
        next(answers)
        cluster.workers[worker.name].send_signal(signal.SIGSTOP)
        code = answers.code()
        cluster.workers[worker.name].send_signal(signal.SIGCONT)
    assert code == grpc.StatusCode.UNAVAILABLE


def test_activations_of_over_4_mib_cross_a_hop(cluster, tmp_path):
    sizes = {"hidden_size": 2048, "head_dim": 8, "intermediate_size": 16, "num_hidden_layers": 2}
    model = tiny_checkpoint("llama", tmp_path, max_position_embeddings=8192, **sizes)
    before = cluster.restart_coordinator(model=model, failure_timeout_s=30).workers[1]
    prompt = [(7 * n) % 500 for n in range(4800)]
    output = cluster.generate(prompt, max_new_tokens=1)
    assert list(output.token_ids) == reference_greedy(model, prompt, 1)[0]
    status = cluster.wait_until(
        lambda s: s.workers[1].tokens_computed - before.tokens_computed >= len(prompt)
    )
    steps = status.workers[1].steps - before.steps
    assert len(prompt) * 2048 * 4 / steps > 4 << 20
