"""A stand-in for torch's `ProcessGroupNCCL` among threads, which holds its user to NCCL's rules.

The emulated card has no queue, so a collective waits where its kernel would run: in the call, or
in a graph's replay. Only the call counts as using the communicator.
"""

import os
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch

# What torch's watchdog does after NCCL reports a lost peer, unless the variable is 0.
_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "ends the process",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "holds the group for a minute",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "ends the ranks that use the same store later",
}


class Nccl:
    """Two ranks. `broken` lists the rules that were broken."""

    def __init__(self, card):
        self.card, self.broken, self.communicators = card, [], {}
        self.changed = threading.Condition()
        self.offers = [[], []]  # each rank's collectives so far

    def install(self, monkeypatch):
        monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", self, raising=False)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        return self

    def Options(self):
        return SimpleNamespace(config=SimpleNamespace(blocking=1))

    def __call__(self, store, rank, size, options):
        if options.config.blocking:
            self.broken.append("a blocking communicator cannot be aborted safely")
        for variable, harm in _WATCHDOG.items():
            if os.environ.get(variable) != "0":
                self.broken.append(f"after a lost peer, torch {harm}")
        self.communicators[rank] = Communicator(self, rank)
        return self.communicators[rank]

    def wait_for(self, condition):
        with self.changed:
            for _ in range(6000):  # a graph's end sends no notice
                if self.changed.wait_for(condition, timeout=0.01):
                    return
        raise TimeoutError

    def is_waiting(self, rank):
        return len(self.offers[rank]) > len(self.offers[1 - rank])


class Communicator:
    def __init__(self, nccl, rank):
        self._nccl, self._rank = nccl, rank
        self._in_use = threading.Lock()
        self._graphs = weakref.WeakSet()
        self.aborting = self.aborted = False
        self.calls = 0

    def broadcast(self, tensors, options):
        self._collective(*tensors, options, lambda *shares: shares[options.rootRank])

    def allreduce(self, tensors, options):
        self._collective(*tensors, options, torch.add)

    def abort(self):
        with self._one_thread():
            self.aborting = True
            self._nccl.wait_for(lambda: not self._graphs)
            self.aborted = True

    def _collective(self, x, options, combine):
        assert not options.asyncOp, "or it runs on another stream, and must be awaited"
        with self._one_thread():
            self.calls += 1
            if self.aborting:
                self._nccl.broken.append("a call after the abort")
            if graph := self._nccl.card.capture:
                self._graphs.add(graph)
                graph.calls.append(partial(self._kernel, x, combine, self.calls))
            else:
                self._kernel(x, combine, None)

    def _kernel(self, x, combine, capture):
        nccl, own = self._nccl, self._nccl.offers[self._rank]
        with nccl.changed:
            own.append((x.clone(), capture))
            nccl.changed.notify_all()
        nccl.wait_for(lambda: self.aborting or not nccl.is_waiting(self._rank))
        if not self.aborting:
            shares, captures = zip(*(offers[len(own) - 1] for offers in nccl.offers), strict=True)
            if len(set(captures)) > 1:
                nccl.broken.append("the ranks ran collectives of different captures")
            x.copy_(combine(*shares))

    @contextmanager
    def _one_thread(self):
        if self._in_use.locked():
            self._nccl.broken.append("two threads at a time")
        with self._in_use:
            yield
