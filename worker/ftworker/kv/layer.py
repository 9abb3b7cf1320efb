"""One layer's blocks on this worker, each under the generation that the coordinator gave it."""

import threading

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcluster.kv import Integers, padded
from ftcluster.spec import BLOCK_TOKENS
from ftworker.kv.memory import Memory, Shape

_PIECE_BYTES = 4 << 20


class LayerBlocks:
    """It begins as a copy or as empty, and may become a stage's cache. Any thread may call it.

    While `epoch` is set, steps write to it without the lock, and `generations` fall behind. That is
    safe, since a step writes only to blocks whose generation the coordinator has retired.
    """

    def __init__(self, memory: Memory, shape: Shape) -> None:
        self._memory, self.shape = memory, shape
        self._lock = threading.RLock()
        self._data = torch.empty(0, 0, dtype=torch.int64)
        self._generations: Integers = np.zeros(0, np.int64)  # of each row that takes up memory
        self._for_stage = False  # the kernels have its address
        self.epoch = 0  # the plan that it serves, or served last
        kinds, heads, size = shape
        self._row_bytes = kinds * heads * BLOCK_TOKENS * size * memory.dtype.itemsize
        self.rows_in_piece = max(1, _PIECE_BYTES // self._row_bytes)

    @property
    def used_bytes(self) -> int:
        return len(self._generations) * self._row_bytes

    @property
    def device_bytes(self) -> int:
        return self._data.nbytes if self._for_stage else 0

    def read(
        self, epoch: int, blocks: Integers, generations: Integers
    ) -> tuple[NDArray[np.bool_], Tensor]:
        """Which of the blocks are here, and a copy of those."""
        with self._lock:
            is_live = epoch != 0 and epoch == self.epoch
            rows = blocks if is_live else self._find(blocks, generations)
            found = (rows >= 0) & (rows < len(self._data))
            return found, self._memory.gather(self._data, torch.from_numpy(rows[found]))

    def write(self, rows: Integers, generations: Integers, blocks: Tensor, capacity: int) -> None:
        """A copy that comes too late, when steps use the rows, is discarded."""
        with self._lock:
            if self.epoch:
                return
            if self._for_stage:
                if not (fits := rows < len(self._data) - 1).all():
                    rows, generations = rows[fits], generations[fits]
                    blocks = blocks[torch.from_numpy(fits)]
            elif rows.max() >= len(self._data):
                self._move(max(capacity, rows.max()) + 1, for_stage=False)
            self._memory.scatter(self._data, torch.from_numpy(rows), blocks)
            if (end := rows.max(initial=-1) + 1) > len(self._generations):
                self._generations = padded(self._generations, end)
            self._generations[rows] = generations

    def seal(self, epoch: int, generations: Integers) -> None:
        """Its plan has ended, with blocks of these generations."""
        with self._lock:
            if epoch == self.epoch:
                self._generations = padded(generations, self._length(generations))

    def reopen(self) -> None:
        """No step of its last plan is left to run."""
        with self._lock:
            self.epoch = 0

    def arrange(self, generations: Integers, epoch: int = 0) -> NDArray[np.bool_]:
        """Put each block in the row of its id, and forget all others. Return which are here."""
        with self._lock:
            scratch_rows = 1 if self._for_stage else 0
            generations = generations[: max(0, len(self._data) - scratch_rows)]
            blocks = np.flatnonzero(generations)
            rows = self._find(blocks, generations[blocks])
            misplaced = (rows >= 0) & (rows != blocks)
            self._shift(rows[misplaced], blocks[misplaced])
            here = np.zeros(len(generations), np.bool_)
            here[blocks[rows >= 0]] = True
            self._generations = padded(generations * here, self._length(generations))
            self.epoch = epoch
            return here

    def shrink(self, rows: int) -> None:
        """Give up the device's memory past so many rows, which new weights may need."""
        with self._lock:
            if self._for_stage and rows < len(self._data):
                self.as_cache(rows)

    def as_cache(self, rows: int) -> Tensor:
        """The tensor of a stage's cache, with the blocks kept. Its last row is scratch space."""
        with self._lock:
            if self._memory.serves_from_host:
                is_fit = len(self._generations) < rows <= len(self._data)
            else:
                is_fit = self._for_stage and rows == len(self._data)
            if not is_fit:
                self._move(rows, for_stage=True)
                torch.cuda.empty_cache()  # or the next layer would fragment this one's old memory
            self._for_stage = True
            return self._memory.as_cache(self._data[:rows], self.shape)

    def _length(self, generations: Integers) -> int:
        return max(len(generations), len(self._generations))

    def _find(self, blocks: Integers, generations: Integers) -> Integers:
        """The row of each block, or -1. Most are in the row of their id."""
        own = self._generations
        if not len(own):
            return np.full(len(blocks), -1)
        rows = np.minimum(blocks, len(own) - 1)
        if (elsewhere := own[rows] != generations).any():
            order = own.argsort()
            places = own.searchsorted(generations[elsewhere], sorter=order)
            rows[elsewhere] = order[np.minimum(places, len(own) - 1)]
        return np.where((own[rows] == generations) & (generations > 0), rows, -1)

    def _shift(self, sources: Integers, targets: Integers) -> None:
        """All are read before any is written. They go through the host, as a GPU has no room."""
        if not len(sources):
            return
        old, new = (torch.from_numpy(rows).split(self.rows_in_piece) for rows in (sources, targets))
        pieces = [self._memory.gather(self._data, rows) for rows in old]
        for rows, piece in zip(new, pieces, strict=True):
            self._memory.scatter(self._data, rows, piece)

    def _move(self, rows: int, *, for_stage: bool) -> None:
        """Into new memory. If there is none to be had, the blocks are lost and the old is freed."""
        generations = np.trim_zeros(self._generations[: rows - 1], "b")
        old = self._data[: len(generations)] if len(generations) else None
        self._data, self._generations = torch.empty(0, 0, dtype=torch.int64), generations[:0]
        try:
            self._data = self._memory.allocate(self.shape, rows, for_stage=for_stage)
        except torch.OutOfMemoryError:  # a GPU may have room for the new, but not for both
            old = None if old is None else old.to("cpu", copy=True)
            self._data = self._memory.allocate(self.shape, rows, for_stage=for_stage)
        if old is not None:
            self._data[: len(old)] = old
        self._generations = generations
