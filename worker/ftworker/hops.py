"""Steps on their way to the next stage, or from a stage's first rank to its others."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ftcluster import codec
from ftcluster.steps import Step
from ftcluster.v1 import cluster_pb2 as wire
from ftops.cuda_device import Gpu
from ftworker.links import Connection, Dialer
from ftworker.links.connection import frame
from ftworker.links.dialer import describe
from ftworker.stage import Counters

STEPS = "steps"  # the kind of connection

_WATCH_S = 0.1  # how soon an idle link's end is noticed


def receive_steps(
    deliver: Callable[[wire.Step, memoryview], None], connection: Connection, gpu: Gpu | None = None
) -> None:
    """For a GPU, activations go from the socket straight into memory that it can fetch."""
    if gpu:
        connection.allocate = gpu.pinned_bytes
    while True:
        head, activations = connection.receive()
        deliver(wire.Step.FromString(head), activations.data)
        del activations  # its memory may serve the next step


class _Unsent(NamedTuple):
    runs: list[memoryview]
    since: float


class Link:
    """One ordered stream of steps. `send` never waits for the network.

    A small step goes straight to the kernel, which spares it the wait for another thread. The
    link's own thread writes whatever is left, while the next step is computed.
    """

    def __init__(
        self,
        dialer: Dialer,
        peer: wire.Peer,
        counters: Counters,
        failed: Callable[[str, str], None],
    ) -> None:
        self._dialer, self._peer, self._counters, self._failed = dialer, peer, counters, failed
        self._changed = threading.Condition()
        self._backlog: deque[_Unsent] = deque()  # while it has any, the connection is the thread's
        self._connection: Connection | None = None
        self._closed = False
        threading.Thread(target=self._run, name="hop", daemon=True).start()

    def send(self, step: Step) -> None:
        since = time.perf_counter()
        payload = [] if step.activations is None else [step.activations]
        runs = frame(codec.encode_step(step).SerializeToString(), *payload)
        with self._changed:
            if self._connection and not self._backlog and len(runs) == 1:
                with suppress(OSError):  # the thread will meet it too
                    runs[0] = self._connection.stream.write_some(runs[0])
            if any(runs):
                self._backlog.append(_Unsent(runs, since))
                self._changed.notify()
            else:
                self._count(since)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            if self._connection:
                self._connection.abort()
            self._changed.notify()

    def _run(self) -> None:
        try:
            with self._dialer.connect(self._peer, STEPS) as connection:
                try:
                    self._connection = connection
                    while self._await_backlog(connection):
                        self._write_oldest(connection)
                finally:
                    with self._changed:
                        self._connection = None
        except OSError as error:
            if not self._closed:
                link = f"the link from {self._dialer.name} to {self._peer.name}"
                self._failed(self._peer.name, f"{link} broke: {describe(error)}")

    def _await_backlog(self, connection: Connection) -> bool:
        """False once the link is closed."""
        with self._changed:
            while not self._closed:
                if connection.stream.is_readable():
                    connection.receive()  # raises: a stage answers only to refuse
                if self._backlog:
                    return True
                self._changed.wait(_WATCH_S)
        return False

    def _write_oldest(self, connection: Connection) -> None:
        for run in self._backlog[0].runs:
            connection.stream.write(run)
        with self._changed:
            self._count(self._backlog.popleft().since)

    def _count(self, since: float) -> None:
        self._counters.hop_s += time.perf_counter() - since
        self._counters.hops += 1
