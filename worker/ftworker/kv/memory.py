"""Where a layer's blocks lie, and how each back end orders the values within one."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor

from ftcluster.spec import BLOCK_TOKENS, ModelSpec
from ftops.cpu import CpuOps
from ftops.ops import Ops

Shape = tuple[int, int, int]  # of a token: kinds, KV heads, head size

# A CPU's pages cost nothing until they are written. With addresses to spare, a later plan with more
# blocks uses the same memory.
_SPARE_ADDRESSES = 4


class Memory:
    """Blocks are rows of 64-bit words, which torch copies faster than narrow values."""

    def __init__(self, ops: Ops, spec: ModelSpec) -> None:
        self._ops, self.spec = ops, spec
        self.dtype: torch.dtype = getattr(torch, spec.dtype)
        self.interleave = ops.cache_interleave(self.dtype)
        self.serves_from_host = isinstance(ops, CpuOps)
        # Of a priority that no graph is captured on.
        on_gpu = ops.device.type == "cuda"
        self._stream = torch.cuda.Stream(ops.device, priority=-1) if on_gpu else None
        self._written: torch.cuda.Event | None = None  # after the last write that was no step's

    def enter_thread(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._ops.device)

    def allocate(self, shape: Shape, rows: int, *, for_stage: bool) -> Tensor:
        kinds, heads, size = shape
        if self.serves_from_host:
            rows *= _SPARE_ADDRESSES
        if for_stage or self.serves_from_host:
            data = self._ops.new_cache(rows, heads, size, self.dtype, kinds)
        else:
            data = torch.empty(rows, kinds, heads, BLOCK_TOKENS * size, dtype=self.dtype)
        return data.flatten(1).view(torch.int64)

    def as_cache(self, data: Tensor, shape: Shape) -> Tensor:
        """The view that the kernels take."""
        self._note_write(data)  # it may have just been moved
        return data.view(self.dtype).view(len(data), *shape[:2], -1)

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        """A copy on the host. A GPU makes it beside the steps, and never waits for them.

        The steps that filled these blocks have ended. A later one may be stuck on a lost rank.
        """
        if self._stream and self._written:
            self._stream.wait_event(self._written)
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            return data.index_select(0, rows.to(data.device)).cpu()

    def scatter(self, data: Tensor, rows: Tensor, blocks: Tensor) -> None:
        data.index_copy_(0, rows.to(data.device), blocks.to(data.device))
        self._note_write(data)

    def is_block(self, blocks: Tensor, shape: Shape, interleave: int) -> bool:
        """Whether each row could be a block of this shape, in that order."""
        is_whole = blocks[0].nbytes == BLOCK_TOKENS * math.prod(shape) * self.dtype.itemsize
        return is_whole and (not interleave or math.gcd(BLOCK_TOKENS, shape[2]) % interleave == 0)

    def reorder(self, blocks: Tensor, shape: Shape, interleave: int) -> Tensor:
        """Another back end's blocks, in the order of this one."""
        if interleave == self.interleave:
            return blocks
        ours, theirs = _order(shape, self.interleave), _order(shape, interleave)
        return blocks.view(self.dtype)[:, theirs.argsort()[ours]].view(torch.int64)

    def _note_write(self, data: Tensor) -> None:
        if data.is_cuda:
            self._written = torch.cuda.current_stream(data.device).record_event()


def _order(shape: Shape, interleave: int) -> Tensor:
    """For each value of a block, its index in the plain order. See Ops.cache_interleave."""
    kinds, heads, size = shape
    plain = torch.arange(kinds * heads * BLOCK_TOKENS * size).view(kinds, heads, BLOCK_TOKENS, size)
    if not interleave:
        return plain.flatten()
    keys = plain[:1].reshape(-1, BLOCK_TOKENS, size // interleave, interleave).transpose(1, 2)
    values = plain[1:].reshape(-1, interleave, size).transpose(1, 2)
    return torch.cat([keys.flatten(), values.flatten()])
