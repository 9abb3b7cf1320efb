"""The collectives among a stage's workers: Gloo on CPUs, and NCCL on GPUs."""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from ftcluster.network import Address, listening_socket
from ftcluster.shards import Role

# The coordinator notices a lost rank long before this, and the next plan closes the group.
_LAST_RESORT = timedelta(minutes=5)

# By default torch ends the process when NCCL loses a peer. Here the next plan closes the group.
os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"


class RanksLost(Exception):
    """Another rank, or the way to it, is gone. It is not this worker's fault."""


def host_rendezvous(host: str) -> distributed.TCPStore:
    """The store through which the ranks that this worker leads find each other."""
    listener = listening_socket(Address(host, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class Group:
    """Every wait here can be ended by `close`, from another thread, so no rank ever hangs."""

    def __init__(self, role: Role, device: torch.device) -> None:
        self.size, self._rank, self._device = role.ranks, role.rank, device
        self.waiting = False
        self._outcomes: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._backend: Any = None

    def connect(self, rendezvous: Address, own_host: str, epoch: int) -> None:
        def build() -> Any:
            client = distributed.TCPStore(*rendezvous, timeout=_LAST_RESORT)
            store = distributed.PrefixStore(str(epoch), client)
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                kind = distributed.ProcessGroupNCCL
                nccl = kind(store, self._rank, self.size, kind.Options())
                # Or the first step would wait for the other ranks, where `close` cannot end it.
                nccl.eager_connect_single_device(self._device)
                return nccl
            # Left to itself, Gloo listens on whatever the host name resolves to.
            gloo: Any = distributed.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(own_host)], _LAST_RESORT
            return gloo(store, self._rank, self.size, options)

        built: Future[Any] = ThreadPoolExecutor(1).submit(build)
        built.add_done_callback(lambda done: self._outcomes.put(done.result))
        self._backend = self._await()

    def broadcast(self, x: Tensor) -> Tensor:
        self._complete(lambda: self._backend.broadcast(x, 0))
        return x

    def reduce(self, x: Tensor) -> Tensor:
        if self._device.type == "cuda":
            self._complete(lambda: self._backend.allreduce([x]))
            return x
        # Gloo's own sum takes the ranks in an order that depends on a value's place in the batch.
        first, *others = shares = [torch.empty_like(x) for _ in range(self.size)]
        self._complete(lambda: self._backend.allgather([shares], [x]))
        return x.copy_(sum(others, first))

    def close(self) -> None:
        def closed() -> None:
            self._outcomes.put(closed)
            raise RuntimeError("the plan was replaced")

        self._outcomes.put(closed)
        if backend := self._backend:
            self._backend = None
            # Tearing down waits for a collective that a frozen peer may never finish.
            threading.Thread(target=backend.abort, daemon=True).start()

    def _complete(self, start: Callable[[], Any]) -> None:
        self.waiting = True  # NCCL takes seconds to open the links of a first collective
        try:
            work = start()
            if self._device.type == "cuda":
                work.wait()  # orders the streams, and does not block the host
                return
        except (RuntimeError, AttributeError) as error:  # AttributeError: closed just now
            raise RanksLost(str(error)) from None
        finally:
            self.waiting = False
        work.get_future().add_done_callback(lambda done: self._outcomes.put(done.wait))
        self._await()

    def _await(self) -> Any:
        self.waiting = True
        try:
            return self._outcomes.get()()
        except RuntimeError as error:
            raise RanksLost(str(error).partition("\n")[0]) from None
        finally:
            self.waiting = False
