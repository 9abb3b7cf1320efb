"""One-token steps on a CPU, replayed from a list of their kernel calls.

Such a step streams the weights through the caches, so the Python between two kernels always runs
cold, and memory idles meanwhile. The list fixes addresses and shapes, as a CUDA graph does.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ftops.cpu import CpuOps
from ftworker.model.batch import Batch, Indices
from ftworker.model.decoder import Decoder
from ftworker.model.layer import Reduce


class Replay:
    """The first step is recorded as it runs."""

    def __init__(
        self, ops: CpuOps, decoder: Decoder, caches: list[Tensor], table_width: int
    ) -> None:
        self._ops, self._decoder, self._caches = ops, decoder, caches
        self._table_width = table_width
        self._calls: list[Callable[[], object]] = []
        self._x = torch.empty(1, decoder.spec.hidden_size)

    def load(self, indices: Indices) -> Batch:
        """What earlier steps left beyond the row's blocks is never read."""
        if not self._calls:
            *fixed, _ = map(np.empty_like, indices)
            self._indices = Indices._make([*fixed, np.zeros((1, self._table_width), np.int32)])
            self._batch = Batch.of([torch.from_numpy(field) for field in self._indices])
        for kept, new in zip(self._indices, indices, strict=True):
            kept[..., : new.shape[-1]] = new
        return self._batch

    def run(self, x: Tensor, reduce: Reduce, progressed: Callable[[], None]) -> Tensor:
        self._x.copy_(x)
        if self._calls:
            for call in self._calls:
                call()
        else:
            with self._ops.recording() as tape:
                self._result = self._decoder.forward(
                    self._x, self._batch, self._caches, tape.of(reduce), tape.of(progressed)
                )
            self._calls = tape.calls
        return self._result.clone()  # a hop may still be sending it during the next step
