"""Where a layer's blocks lie, and how each back end orders the values within one."""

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
        return data.view(self.dtype).view(len(data), *shape[:2], -1)

    def gather(self, data: Tensor, rows: Tensor) -> Tensor:
        """A copy on the host. A GPU makes it beside the steps, and only this thread waits."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.default_stream(self._ops.device))
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            return data.index_select(0, rows.to(data.device)).cpu()

    def scatter(self, data: Tensor, rows: Tensor, blocks: Tensor) -> None:
        data.index_copy_(0, rows.to(data.device), blocks.to(data.device))

    def reorder(self, blocks: Tensor, shape: Shape, interleave: int) -> Tensor:
        """Another back end's blocks, in the order of this one."""
        if interleave == self.interleave:
            return blocks
        ours, theirs = _order(shape, self.interleave), _order(shape, interleave)
        return blocks.view(self.dtype)[:, theirs.argsort()[ours]].view(torch.int64)


def _order(shape: Shape, interleave: int) -> Tensor:
    """For each value of a block, its index in the plain order. See Ops.cache_interleave."""
    kinds, heads, size = shape
    plain = torch.arange(kinds * heads * BLOCK_TOKENS * size).view(kinds, heads, BLOCK_TOKENS, size)
    if not interleave:
        return plain.flatten()
    keys = plain[:1].reshape(-1, BLOCK_TOKENS, size // interleave, interleave).transpose(1, 2)
    values = plain[1:].reshape(-1, interleave, size).transpose(1, 2)
    return torch.cat([keys.flatten(), values.flatten()])
