"""Ports, dialers and links in one process, on real sockets."""

import queue
import socket
import struct
import threading
from array import array
from contextlib import ExitStack, closing
from functools import partial

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ftcluster import codec, network
from ftcluster.errors import UserError
from ftcluster.security import Tls
from ftcluster.steps import Row, Step
from ftcluster.v1.cluster_pb2 import Peer
from ftworker.hops import STEPS, Link, receive_steps
from ftworker.links import Dialer, Port
from ftworker.links.buffers import Buffers
from ftworker.links.connection import PREFACE
from ftworker.stage import Counters
from tests.support.certificates import self_signed
from tests.support.cluster import PATIENCE_S, wait_for

TOKEN = "cluster-token-77ab"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return Tls(**self_signed(tmp_path_factory.mktemp("tls")))


@pytest.fixture(params=["clear", "tls"])
def tls(request, certificate):
    return certificate if request.param == "tls" else None


@pytest.fixture
def port(tls):
    with closing(Port("b", "127.0.0.1", 0, TOKEN, tls)) as port:
        port.serve("echo", echo)
        yield port


@pytest.fixture
def dialer(tls):
    return Dialer("a", "127.0.0.1", TOKEN, tls, PATIENCE_S)


def peer_at(port):
    return Peer(name="b", address=str(port.address))


def echo(connection):
    while True:
        connection.send(*connection.receive())


def step_of(number, tokens, dtype=np.float32):
    row = Row(1, 0, array("i", [1] * tokens), array("i", range(-(-tokens // 16))))
    values = np.random.default_rng(number).integers(0, 1000, (tokens, 1024)).astype(dtype)
    return Step(1, number, [row], activations=values)


@pytest.mark.parametrize("background", [False, True])
def test_messages_of_every_size_arrive_whole_both_ways(port, dialer, background):
    random = np.random.default_rng(0)
    with dialer.connect(peer_at(port), "echo", background=background) as connection:
        for size in (0, 1, 1 << 16, (1 << 16) + 1, 9_000_001, 5):
            data = random.integers(0, 256, size, np.uint8)
            connection.send(b"head %d" % size, data[: size // 3].tobytes(), data[size // 3 :])
            head, payload = connection.receive()
            assert head == b"head %d" % size
            assert np.array_equal(payload, data)
    assert port.bytes_received["echo"] > 9_000_001
    assert port.bytes_received[STEPS] == 0


def test_steps_keep_their_order_and_values_though_the_receiver_stalls(port, dialer):
    arrived, go, counters = queue.SimpleQueue(), threading.Event(), Counters()

    def deliver(message, payload):
        arrived.put(codec.decode_step(message, payload))
        assert message.number != 1 or go.wait(PATIENCE_S)

    port.serve(STEPS, partial(receive_steps, deliver))
    sizes = [1] + [15] * 200 + [3000, 1, 2000, 3000, 2]  # far more than the kernel will hold
    types = np.float32, np.float16, np.int16
    steps = [step_of(n, tokens, types[n % 3]) for n, tokens in enumerate(sizes)]
    with closing(Link(dialer, peer_at(port), counters, lambda *why: arrived.put(why))) as link:
        link.send(steps[0])
        received = [arrived.get(timeout=PATIENCE_S)]
        for step in steps[1:]:
            link.send(step)
        go.set()
        received += [arrived.get(timeout=PATIENCE_S) for _ in steps[1:]]
        wait_for(lambda: counters.hops == len(steps))
    for got, sent in zip(received, steps, strict=True):
        assert (got.number, got.rows) == (sent.number, sent.rows)
        np.testing.assert_array_equal(got.activations, sent.activations, strict=True)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (codec.MalformedStep("the step is too large"), "the step is too large"),
        (OSError(), "the connection was closed"),
    ],
)
def test_an_idle_link_says_why_it_broke(port, dialer, error, cause):
    def deliver(*_):
        raise error

    failures = queue.SimpleQueue()
    port.serve(STEPS, partial(receive_steps, deliver))
    with closing(Link(dialer, peer_at(port), Counters(), lambda *why: failures.put(why))) as link:
        link.send(step_of(0, 1))
        broke = failures.get(timeout=PATIENCE_S)
    assert broke == ("b", f"the link from a to b broke: {cause}")


@pytest.mark.parametrize("background", [False, True])
def test_abort_ends_a_send_that_nobody_reads(port, dialer, background):
    done = threading.Event()
    port.serve("deaf", lambda _: done.wait(PATIENCE_S))
    with dialer.connect(peer_at(port), "deaf", background=background) as connection:
        threading.Timer(0.05, connection.abort).start()
        with pytest.raises(OSError):
            connection.send(b"", np.zeros(64 << 20, np.uint8))
    done.set()


def test_a_link_that_takes_no_byte_is_dead():
    done = threading.Event()
    with closing(Port("b", "127.0.0.1", 0, None, None)) as port:
        port.serve("deaf", lambda _: done.wait(PATIENCE_S))
        impatient = Dialer("a", "127.0.0.1", None, None, 1)
        with impatient.connect(peer_at(port), "deaf") as connection, pytest.raises(TimeoutError):
            connection.send(b"", np.zeros(64 << 20, np.uint8))
    done.set()


def test_each_fault_of_a_link_is_named(certificate, tmp_path):
    def fault(port, name="b", token=TOKEN, tls=None):
        dialer = Dialer("a", "127.0.0.1", token, tls, PATIENCE_S)
        return dialer.fault(Peer(name=name, address=str(port.address)))

    with closing(Port("b", "127.0.0.1", 0, TOKEN, None)) as clear:
        assert fault(clear) is None
        assert "(b is there)" in fault(clear, name="c")
        assert "missing or wrong cluster token" in fault(clear, token="guess")
        assert "only one of the two uses TLS" in fault(clear, tls=certificate)
    assert "(Connection refused); check the firewall" in fault(clear)
    with closing(Port("b", "127.0.0.1", 0, TOKEN, certificate)) as secure:
        assert "only one of the two uses TLS" in fault(secure)
        assert "certificate verify failed" in fault(secure, tls=Tls(**self_signed(tmp_path)))
    with closing(Port("b", "127.0.0.2", 0, TOKEN, certificate)) as misnamed:
        assert "not valid for '127.0.0.2'" in fault(misnamed, tls=certificate)


def test_a_key_of_another_certificate_is_named(certificate, tmp_path):
    with pytest.raises(UserError, match="belongs to the certificate"):
        Port("b", "127.0.0.1", 0, TOKEN, Tls(certificate.cert, self_signed(tmp_path)["key"]))


def test_an_unknown_kind_is_refused(port, dialer):
    with pytest.raises(ConnectionError, match="b serves no 'gossip'"):
        dialer.connect(peer_at(port), "gossip")


def test_a_stranger_cannot_announce_a_large_message():
    with (
        closing(Port("b", "127.0.0.1", 0, TOKEN, None)) as port,
        socket.create_connection(port.address, PATIENCE_S) as stranger,
    ):
        stranger.sendall(PREFACE + struct.pack("<II?", 1 << 30, 0, False))
        assert stranger.recv(1) == b""


def test_idle_strangers_keep_out_neither_workers_nor_health_checks(port, dialer, tls):
    with dialer.connect(peer_at(port), "echo") as older, ExitStack() as stack:
        connect = partial(socket.create_connection, port.address, PATIENCE_S)
        strangers = [stack.enter_context(connect()) for _ in range(140)]
        assert strangers[0].recv(1) == b""
        older.send(b"still here")
        assert older.receive().head == b"still here"
        assert dialer.fault(peer_at(port)) is None
        with network.open_channel(port.address, tls) as channel:
            check = health_pb2_grpc.HealthStub(channel).Check
            for service in ("", "liveness"):
                answer = check(health_pb2.HealthCheckRequest(service=service))
                assert answer.status == health_pb2.HealthCheckResponse.SERVING
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                check(health_pb2.HealthCheckRequest(service="x" * 1000))


def test_memory_is_lent_again_only_when_no_view_of_it_is_left():
    buffers, size = Buffers(), 4 << 20
    first = buffers.take(size)
    address, view = first.ctypes.data, np.frombuffer(first.data, np.float32).reshape(4, -1)[1:]
    del first
    second = buffers.take(size)
    assert second.ctypes.data != address
    del view
    assert buffers.take(size - 8).ctypes.data == address
