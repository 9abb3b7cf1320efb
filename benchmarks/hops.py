"""How long a step takes from one worker's process to another's, against a bare socket.

    python benchmarks/hops.py [--tokens 1 64 1024 4096] [--hidden 4096] [--tls CERT KEY]

A hop is timed from `Link.send` until the receiver has decoded the step and acknowledged it with one
byte. The bare socket sends the same values with `sendall`, reads them into memory that it has used
before, and gets the same acknowledgement. They take turns on loopback.
"""

import argparse
import multiprocessing
import socket
import statistics
import sys
import time
from array import array
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

import numpy as np
from servers import HOST

from ftcluster import codec, linux
from ftcluster.security import Tls
from ftcluster.spec import blocks_for
from ftcluster.steps import Row, Step
from ftcluster.v1 import cluster_pb2 as wire
from ftworker.hops import STEPS, Link, receive_steps
from ftworker.links import Dialer, Port
from ftworker.stage import Counters


def receive(pipe: Pipe, most_bytes: int, tls: Tls | None) -> None:
    """Serve both kinds of transfer. The pipe carries the acknowledgements."""
    linux.reuse_large_buffers()

    def deliver(message: wire.Step, payload: memoryview) -> None:
        codec.decode_step(message, payload)
        pipe.send_bytes(b".")

    port = Port("receiver", HOST, 0, None, tls)
    port.serve(STEPS, partial(receive_steps, deliver))
    listener = socket.create_server((HOST, 0))
    pipe.send((str(port.address), listener.getsockname()))
    bare = listener.accept()[0]
    if tls:
        bare = tls.server_context().wrap_socket(bare, server_side=True)
    memory = np.ones(most_bytes, np.uint8).data
    while size := int.from_bytes(bare.recv(8)):
        missing = memory[:size]
        while missing:
            missing = missing[bare.recv_into(missing) :]
        pipe.send_bytes(b".")


def prefill(tokens: int, hidden: int) -> Step:
    row = Row(1, 0, array("i", range(tokens)), array("i", range(blocks_for(tokens))))
    values = np.random.default_rng(0).standard_normal((tokens, hidden), np.float32)
    return Step(1, 1, [row], activations=values)


def send_bare(bare: socket.socket, values: memoryview) -> None:
    bare.sendall(values.nbytes.to_bytes(8))
    bare.sendall(values)


def milliseconds(send: Callable[[], None], pipe: Pipe) -> float:
    began = time.perf_counter()
    send()
    pipe.recv_bytes()
    return (time.perf_counter() - began) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256, 1024, 4096, 8192])
    parser.add_argument("--hidden", type=int, default=4096, help="float32 values for each token")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--tls", type=Path, nargs=2, metavar=("CERT", "KEY"), help=f"for {HOST}")
    options = parser.parse_args()
    tls = Tls(*options.tls, ca=options.tls[0]) if options.tls else None
    linux.reuse_large_buffers()

    processes = multiprocessing.get_context("spawn")
    pipe, far_end = processes.Pipe()
    most_bytes = 4 * max(options.tokens) * options.hidden
    processes.Process(target=receive, args=[far_end, most_bytes, tls], daemon=True).start()
    far_end.close()
    port_address, bare_address = pipe.recv()
    bare = socket.create_connection(bare_address)
    bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if tls:
        bare = tls.client_context().wrap_socket(bare, server_hostname=HOST)
    peer = wire.Peer(name="receiver", address=port_address)
    dialer = Dialer("sender", HOST, None, tls, timeout_s=60)
    link = Link(dialer, peer, Counters(), lambda _, cause: print(cause, file=sys.stderr))

    print(f"{'values':>14} {'hop, ms':>9} {'bare, ms':>9} {'ratio':>6} {'hop, GB/s':>10}")
    for tokens in options.tokens:
        step = prefill(tokens, options.hidden)
        values = step.activations.data.cast("B")
        ways = partial(link.send, step), partial(send_bare, bare, values)
        rounds = [[milliseconds(way, pipe) for way in ways] for _ in range(1 + options.rounds)]
        hop_ms, bare_ms = map(statistics.median, zip(*rounds[1:], strict=True))
        shape, rate = f"{tokens} x {options.hidden}", values.nbytes / hop_ms / 1e6
        print(f"{shape:>14} {hop_ms:9.3f} {bare_ms:9.3f} {hop_ms / bare_ms:6.2f} {rate:10.2f}")
    link.close()


if __name__ == "__main__":
    main()
