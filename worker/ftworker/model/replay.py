"""Small steps on a CPU, replayed from a list of their kernel calls.

Such a step streams the weights through the caches, so the Python between two kernels always runs
cold, and memory idles meanwhile. The list fixes addresses and shapes, as a CUDA graph does.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ftcluster.steps import Row
from ftops.cpu import CpuOps
from ftworker.model.batch import Batch, Indices, index_rows
from ftworker.model.decoder import Decoder
from ftworker.model.layer import Reduce

SIZES = range(1, 17)  # in tokens


class Replay:
    """Runs the layers on any step of exactly `size` tokens. The first is recorded as it runs."""

    def __init__(
        self,
        size: int,
        decoder: Decoder,
        caches: list[Tensor],
        table_width: int,
        progressed: Callable[[], None],
    ) -> None:
        self.size = size
        self._decoder, self._caches = decoder, caches
        self._table_width, self._progressed = table_width, progressed
        self._calls: list[Callable[[], object]] = []

    def load(self, rows: list[Row]) -> Batch:
        """There is room for a row for each token, and those left over are empty.

        What earlier steps left beyond a row's blocks is never read.
        """
        new = index_rows(self._decoder.spec, rows)
        if not self._calls:
            self._indices = Indices._make(map(np.empty_like, new))._replace(
                row_starts=np.empty(self.size + 1, np.int32),
                block_tables=np.zeros((self.size, self._table_width), np.int32),
            )
            self._batch = Batch.of([torch.from_numpy(field) for field in self._indices])
        self._indices.row_starts.fill(self.size)
        for kept, field in zip(self._indices, new, strict=True):
            kept[tuple(map(slice, field.shape))] = field
        return self._batch

    def replay(self, x: Tensor, reduce: Reduce) -> Tensor:
        if self._calls:
            self._x.copy_(x)
            for call in self._calls:
                call()
        else:
            self._record(x, reduce)
        return self._result.clone()  # a hop may still be sending it during the next step

    def _record(self, x: Tensor, reduce: Reduce) -> None:
        ops, self._x = self._decoder.ops, x.clone()
        assert isinstance(ops, CpuOps)
        with ops.recording() as tape:
            self._result: Tensor = self._decoder.forward(
                self._x, self._batch, self._caches, tape.of(reduce), tape.of(self._progressed)
            )
        self._calls = tape.calls
