"""The collectives among a stage's workers: Gloo on CPUs, and NCCL on GPUs.

One thread computes. Another may `close` the group at any time, which ends every wait in it, and
the compute thread then calls `release`. So a lost rank never leaves the others hanging.
"""

import gc
import logging
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from ftcluster.commands import exit_now
from ftcluster.network import Address, listening_socket
from ftcluster.shards import Role

log = logging.getLogger(__name__)

# The coordinator notices a lost rank long before this, and the next plan closes the group.
_LAST_RESORT = timedelta(minutes=5)
# For NCCL to abort, and the compute thread to come back.
_ABORT_TIMEOUT_S = 30.0

# By default torch ends the process when NCCL loses a peer. Here the next plan closes the group.
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
# Even so, torch would then hold the group for a minute while ranks dump a trace, and leave a flag
# in the rendezvous store that ends the ranks of later plans.
os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"
os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(_LAST_RESORT.seconds))
# Open every link at the start, and register no buffers in a capture. After `connect`, only
# kernels then wait for a peer, and an abort ends those.
os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")


class RanksLost(Exception):
    """Another rank, or the way to it, is gone. It is not this worker's fault."""


def host_rendezvous(host: str) -> distributed.TCPStore:
    """The store through which the ranks that this worker leads find each other."""
    listener = listening_socket(Address(host, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class Group(ABC):
    """`waiting` is true while this rank is known to wait for the others."""

    def __init__(self, role: Role, device: torch.device) -> None:
        self.size, self._rank, self._device = role.ranks, role.rank, device
        self.waiting = False
        self._outcomes: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._backend: Any = None

    def connect(self, rendezvous: Address, own_host: str, epoch: int) -> None:
        def build() -> None:
            client = distributed.TCPStore(*rendezvous, timeout=_LAST_RESORT)
            self._build(distributed.PrefixStore(str(epoch), client), own_host)

        built: Future[None] = ThreadPoolExecutor(1).submit(build)
        built.add_done_callback(lambda done: self._outcomes.put(done.result))
        self._await()

    @abstractmethod
    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite x with rank 0's."""

    @abstractmethod
    def reduce(self, x: Tensor) -> Tensor:
        """Overwrite x with the sum of all ranks'."""

    def barrier(self) -> None:
        with self._waiting():
            self.reduce(torch.zeros(1, device=self._device)).item()

    def close(self) -> None:
        def closed() -> None:
            self._outcomes.put(closed)
            raise RuntimeError("the plan was replaced")

        self._outcomes.put(closed)
        self._abort()

    @abstractmethod
    def release(self) -> None:
        """Call this after `close`, once nothing refers to the graphs that hold collectives."""

    @abstractmethod
    def _build(self, store: distributed.Store, own_host: str) -> None:
        """Set `_backend`. This runs on a thread of its own, which `close` leaves behind."""

    @abstractmethod
    def _abort(self) -> None:
        """Give up the backend, without waiting."""

    def _await(self) -> None:
        with self._waiting(), _peers_at_fault():
            self._outcomes.get()()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        finally:
            self.waiting = False


class GlooGroup(Group):
    def __init__(self, role: Role, device: torch.device) -> None:
        super().__init__(role, device)
        self._starting = threading.Lock()
        self._latest: Any = None  # collective

    def broadcast(self, x: Tensor) -> Tensor:
        self._complete(lambda gloo: gloo.broadcast(x, 0))
        return x

    def reduce(self, x: Tensor) -> Tensor:
        # Gloo's own sum takes the ranks in an order that depends on a value's place in the batch.
        first, *others = shares = [torch.empty_like(x) for _ in range(self.size)]
        self._complete(lambda gloo: gloo.allgather([shares], [x]))
        return x.copy_(sum(others, first))

    def release(self) -> None:
        """Gloo holds nothing that the next plan needs."""

    def _build(self, store: distributed.Store, own_host: str) -> None:
        # Left to itself, Gloo listens on whatever the host name resolves to.
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(own_host)], _LAST_RESORT
        self._backend = gloo(store, self._rank, self.size, options)

    def _abort(self) -> None:
        def outlast(backend: Any, work: Any) -> None:
            backend.abort()
            with suppress(RuntimeError):
                if work:
                    work.wait()

        with self._starting:
            backend, self._backend = self._backend, None
        if backend:
            # Whoever lets go of the backend last waits for its collective, which a frozen peer may
            # never finish. So a thread of its own holds it until then.
            threading.Thread(target=outlast, args=[backend, self._latest], daemon=True).start()

    def _complete(self, start: Callable[[Any], Any]) -> None:
        with self._starting, _peers_at_fault():
            if self._backend is None:
                raise RanksLost("the plan was replaced")
            work = self._latest = start(self._backend)
        work.get_future().add_done_callback(lambda done: self._outcomes.put(done.wait))
        self._await()


class NcclGroup(Group):
    """A collective is only queued on the current stream, so a CUDA graph can capture it.

    NCCL's rules shape the rest. Only a non-blocking communicator may be aborted at any point, and
    only one thread may use it at a time. An abort first ends the kernels that wait for a peer,
    which leave wrong sums and no error. It returns when every graph with a collective is gone.
    """

    def __init__(self, role: Role, device: torch.device) -> None:
        super().__init__(role, device)
        self._one_thread = threading.Lock()
        self._connected = self._closed = False
        self._aborter = threading.Thread(target=self._abort_in_turn, daemon=True)
        self._deadline = threading.Timer(_ABORT_TIMEOUT_S, _give_up)
        self._deadline.daemon = True

    def connect(self, rendezvous: Address, own_host: str, epoch: int) -> None:
        super().connect(rendezvous, own_host, epoch)
        self._connected = True

    def broadcast(self, x: Tensor) -> Tensor:
        options = distributed.BroadcastOptions()
        options.rootRank, options.asyncOp = 0, False
        with self._turn():
            self._backend.broadcast([x], options)
        return x

    def reduce(self, x: Tensor) -> Tensor:
        options = distributed.AllreduceOptions()
        options.asyncOp = False  # on the current stream
        with self._turn():
            self._backend.allreduce([x], options)
        return x

    def release(self) -> None:
        """The next plan waits for the abort, which frees memory and may not overlap a capture."""
        gc.collect()
        if self._connected:
            self._aborter.join()
        self._deadline.cancel()

    def _build(self, store: distributed.Store, own_host: str) -> None:
        torch.cuda.set_device(self._device)
        options = distributed.ProcessGroupNCCL.Options()
        options.config.blocking = 0
        with self._turn():
            self._backend = distributed.ProcessGroupNCCL(store, self._rank, self.size, options)
        self.reduce(torch.zeros(1, device=self._device))  # the first waits for all the links

    def _abort(self) -> None:
        self._closed = True
        self._aborter.start()
        if self._connected:
            self._deadline.start()

    def _abort_in_turn(self) -> None:
        with self._one_thread:
            backend, self._backend = self._backend, None
        if backend:  # and no other thread can reach it any more
            torch.cuda.set_device(self._device)
            backend.abort()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._one_thread, _peers_at_fault():
            if self._closed:
                raise RanksLost("the plan was replaced")
            yield


def make_group(role: Role, device: torch.device) -> Group:
    return NcclGroup(role, device) if device.type == "cuda" else GlooGroup(role, device)


@contextmanager
def _peers_at_fault() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RanksLost(str(error).partition("\n")[0]) from None


def _give_up() -> None:
    log.error(
        "NCCL has not let go of the GPU %g s after its plan ended; exiting, to be restarted",
        _ABORT_TIMEOUT_S,
    )
    exit_now(1)
