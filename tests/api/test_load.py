"""No client can stop another: not with connections, calls or memory, nor by standing still."""

import json
import select
import signal
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ftcluster import linux, network
from ftcluster.v1.inference_pb2_grpc import InferenceStub
from tests.api.support import CONTEXT, call, connect, metric, refusals
from tests.support.cluster import PATIENCE_S, Cluster, request, wait_for

pytestmark = pytest.mark.slow

FILES, MIB = 1024, 1 << 20
HTTP_CALLS, GRPC_CALLS = 448, 4096  # at that many files, as docs/limits.md says
SHORT = {"prompt": [1], "max_tokens": 3}
HEAVY = {"prompt": [1], "max_tokens": 2000, "logprobs": 128, "ignore_eos": True}
GENERATE = "/ftcluster.v1.Inference/Generate"


class FewFiles(Cluster):
    def start_coordinator(self):
        super().start_coordinator(prefix=["prlimit", f"--nofile=256:{FILES}"])


@pytest.fixture(scope="module")
def small(tmp_path_factory, model):
    linux.raise_file_limit(4 * FILES)
    settings = {"max_client_memory": "16MiB", "kv_cache_tokens": 2 * CONTEXT}
    settings |= {"failure_timeout_s": PATIENCE_S}
    with FewFiles(tmp_path_factory.mktemp("small"), model, workers=1, **settings) as cluster:
        yield cluster
        assert "Traceback" not in cluster.coordinator.log


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, model):
    settings = {"client_timeout_s": 2, "kv_cache_tokens": 2 * CONTEXT}
    settings |= {"failure_timeout_s": PATIENCE_S}
    with Cluster(tmp_path_factory.mktemp("impatient"), model, workers=1, **settings) as cluster:
        yield cluster
        assert "Traceback" not in cluster.coordinator.log


@pytest.fixture
def dial():
    """Opens a connection that lasts for the test. `host` is the client's own loopback address."""
    with ExitStack() as stack:

        def dial(address, first=b"", host="127.0.0.1"):
            sock = stack.enter_context(socket.socket())
            sock.settimeout(PATIENCE_S)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 12)
            sock.bind((host, 0))
            sock.connect(network.Address.parse(address))
            with suppress(ConnectionError):
                sock.sendall(first)
            return sock

        yield dial


def post(body=None, length=None):
    data = json.dumps(body).encode() if body else b""
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {length or len(data)}"
    return f"{head}\r\n\r\n".encode() + data


def until_closed(sock):
    data = b""
    with suppress(ConnectionError):
        while chunk := sock.recv(1 << 16):
            data += chunk
    return data


def own_channel(cluster, *options):
    return grpc.insecure_channel(cluster.address, [*network.channel_options(), *options])


@contextmanager
def frozen(cluster):
    """So that no request ends by itself."""
    worker = cluster.workers[cluster.stages()[0].name]
    worker.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        worker.send_signal(signal.SIGCONT)


def wait_released(cluster):
    wait_for(lambda: metric(cluster, "calls") == 1 and not metric(cluster, "client_memory_bytes"))


def test_idle_connections_leave_streams_joins_and_new_clients_alone(small, dial):
    logged, before = len(small.coordinator.log), refusals(small)
    stream = small.stream([1], max_new_tokens=CONTEXT - 1)
    next(stream)
    for port in ("http", "listen"):
        for _ in range(1100):
            dial(small.settings[port])
    assert call(small, "POST", "/v1/completions", SHORT)[0] == 200
    assert 512 < psutil.Process(small.coordinator.pid).num_fds() < FILES - 128

    small.start_worker("late")
    tokens = small.wait_until(lambda status: len(status.workers) == 2).tokens_generated
    small.wait_until(lambda status: status.tokens_generated > tokens)
    assert next(stream).outputs
    stream.cancel()
    with own_channel(small) as channel:
        generate = InferenceStub(channel).Generate
        assert generate(request([1], max_new_tokens=3), wait_for_ready=True, timeout=PATIENCE_S)

    assert (refusals(small) - before)["connections"] >= 1100 - 512
    wait_for(lambda: "more records like this: refused an HTTP connection" in small.coordinator.log)
    assert len(small.coordinator.log) - logged < 30_000


def test_past_the_limit_on_calls_a_stalled_one_makes_room(small, dial):
    stalled = [dial(small.settings["http"], post(length=10)) for _ in range(HTTP_CALLS)]
    wait_for(lambda: metric(small, "calls") == HTTP_CALLS + 1)
    wait_for(lambda: call(small, "POST", "/v1/completions", SHORT)[0] == 200)
    answer = select.select(stalled, [], [], PATIENCE_S)[0][0].recv(4096)
    assert answer.startswith(b"HTTP/1.1 429") and b"retry-after: 1" in answer


def test_past_the_limit_on_calls_a_new_one_is_refused_and_probes_are_not(small, dial):
    wait_released(small)
    with frozen(small):
        for _ in range(HTTP_CALLS):
            dial(small.settings["http"], post(SHORT))
        small.wait_until(lambda status: status.running + status.queued == HTTP_CALLS)
        status, body = call(small, "POST", "/v1/completions", SHORT)
        assert (status, body["error"]["type"]) == (429, "rate_limit_error")
        assert call(small, "GET", "/health")[0] == 200


def test_a_channel_that_takes_every_grpc_call_loses_one_to_a_neighbour(small):
    wait_released(small)
    before = refusals(small)
    with own_channel(small) as greedy:
        watch = health_pb2_grpc.HealthStub(greedy).Watch
        watches = []
        for _ in range(GRPC_CALLS):
            watches.append(watch(health_pb2.HealthCheckRequest()))
            next(watches[-1])
        with pytest.raises(grpc.RpcError, match="4096 calls are in progress"):
            next(watch(health_pb2.HealthCheckRequest()))
        assert len(small.generate([1], max_new_tokens=3).token_ids) == 3
        assert watches[-1].code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert (refusals(small) - before) == {"calls": 2}
    wait_released(small)


def test_many_unfinished_bodies_are_dropped_before_a_neighbours_larger_one(small, dial):
    part = post(length=2 * MIB) + b" " * MIB
    greedy = [dial(small.settings["http"], part, host="127.0.0.2") for _ in range(15)]
    wait_for(lambda: metric(small, "client_memory_bytes") == 15 * MIB)
    assert call(small, "POST", "/v1/completions", json.dumps(SHORT) + " " * 4 * MIB)[0] == 200
    dropped = select.select(greedy, [], [], PATIENCE_S)[0]
    assert dropped[0].recv(12) == b"HTTP/1.1 429"
    assert metric(small, "client_memory_bytes") == 11 * MIB


def test_an_unread_answer_is_dropped_and_one_that_is_read_is_not(small, dial):
    wait_released(small)
    before = refusals(small)
    unread = dial(small.settings["http"], post(HEAVY | {"stream": True}))
    status, events = call(small, "POST", "/v1/completions", HEAVY | {"stream": True})
    assert (status, '"finish_reason":"length"' in events) == (200, True)
    wait_for(lambda: (refusals(small) - before) == {"memory": 1})
    assert b"[DONE]" not in until_closed(unread)
    wait_released(small)


def test_a_whole_answer_past_the_memory_is_refused_by_the_keys_name(small):
    with pytest.raises(grpc.RpcError, match="max_client_memory") as refusal:
        small.generate([1], max_new_tokens=400, top_logprobs=128, n=4)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    small.wait_clean()
    wait_released(small)


def test_connections_that_idle_or_send_slowly_are_closed(impatient, dial):
    http, before = impatient.settings["http"], refusals(impatient)
    silent = [dial(http), dial(http, b"GET /health HTTP/1.1\r\nho"), dial(impatient.address)]
    silent += [dial(http, b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")]
    never = threading.Event()
    no_request = impatient.channel.stream_unary(GENERATE).future(iter(never.wait, True))

    dribbling = dial(http, post(length=1 << 20))
    while not select.select([dribbling], [], [], 0.2)[0]:
        dribbling.sendall(b" ")
    assert until_closed(dribbling).startswith(b"HTTP/1.1 408")
    assert no_request.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    never.set()
    for sock in silent:
        until_closed(sock)
    assert (refusals(impatient) - before) == {"timeout": 2}


def test_an_idle_grpc_connection_is_closed_and_its_client_does_not_notice(impatient):
    with own_channel(impatient) as channel:
        check, states = health_pb2_grpc.HealthStub(channel).Check, []
        check(health_pb2.HealthCheckRequest())
        channel.subscribe(states.append)
        wait_for(lambda: grpc.ChannelConnectivity.IDLE in states)
        channel.unsubscribe(states.append)
        assert check(health_pb2.HealthCheckRequest()).status


def test_clients_that_never_read_are_cut_off_and_their_work_stops(impatient, dial):
    before = refusals(impatient)
    dial(impatient.settings["http"], post(HEAVY | {"max_tokens": 300}))
    dial(impatient.settings["http"], post(HEAVY | {"max_tokens": 8000, "stream": True}))
    with own_channel(impatient, ("grpc.http2.bdp_probe", 0)) as channel:
        message = request([1], max_new_tokens=8000, top_logprobs=128)
        unread = InferenceStub(channel).GenerateStream(message)
        wait_for(lambda: (refusals(impatient) - before) == {"timeout": 3})
        assert unread.code() == grpc.StatusCode.UNAVAILABLE
    impatient.wait_clean()
    wait_released(impatient)


def test_waiting_for_the_cluster_is_no_fault_of_the_clients(impatient, dial):
    connection = connect(impatient)
    with frozen(impatient):
        connection.request("POST", "/v1/completions", json.dumps(SHORT))
        until_closed(dial(impatient.settings["http"]))  # which takes the whole timeout
    assert connection.getresponse().status == 200
