"""How a quantised matrix is stored on a GPU. csrc/cuda/codes.cuh describes the layout."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ftcluster.formats import Quantised
from ftops.cuda_matrix import DensePiece, padded
from ftops.matrix import Piece, host_planes

SLAB = 128  # inputs

_PANEL = 32  # rows
_HEADER = 2 * SLAB  # inputs
_SCALE_TYPES = ("float32", "float16", "bfloat16", "exponent")
_CHUNK_CODES = 1 << 24  # packed at a time, so that loading needs little more than the weights


class Panels(NamedTuple):
    """As csrc/cuda/kernels.h takes them."""

    codes: Tensor
    headers: Tensor
    table: Tensor | None
    minimums: int
    factors: int
    offsets: int
    scale_type: int
    zero: int
    group: int
    block: int
    is_float: bool
    nibbles: bool
    outputs: int
    gated: bool


@dataclass(frozen=True)
class QuantisedPiece(Piece):
    rows: int  # of all the matrices of a stack
    panels: Panels
    order: Tensor | None  # the input of each column, where the one after the last is zero

    @property
    def columns(self) -> int:
        return self.data.shape[1] * SLAB

    def prepare(self, x: Tensor, chosen: Tensor | None = None) -> Tensor:
        """x as the kernels take it. A stack needs the matrix that each pair has chosen."""
        if self.order is None:
            return padded(x, self.columns)
        x = functional.pad(x, (0, 1))
        if chosen is None:
            return x.index_select(1, self.order)
        by_pair = x[:, None].expand(-1, len(chosen) // len(x), -1).flatten(0, 1)
        return by_pair.gather(1, self.order.index_select(0, chosen))


GpuPiece = DensePiece | QuantisedPiece


def store_quantised(
    source: Quantised, bias: Tensor | None, gated: bool, device: torch.device
) -> QuantisedPiece:
    scheme, (rows, columns) = source.scheme, source.codes.shape
    outputs, padding = rows // 2 if gated else rows, -columns % SLAB
    stored = _stored_rows(outputs, gated)
    host_codes = torch.from_numpy(source.codes)
    shape = len(stored), (columns + padding) // SLAB, scheme.bits, 4 * _PANEL
    codes = torch.zeros(shape, dtype=torch.int32, device=device)
    step = max(1, _CHUNK_CODES // (_PANEL * columns))
    for start in range(0, len(stored), step):
        chunk = host_codes[stored[start : start + step]].to(device)
        codes[start : start + step] = _pack(functional.pad(chunk, (0, padding)), scheme.bits)

    headers, starts = _headers(source, stored)
    table = torch.tensor(scheme.table, dtype=torch.int8).to(device) if scheme.table else None
    panels = Panels(
        codes,
        headers.to(device),
        table,
        *starts,
        scale_type=_SCALE_TYPES.index(scheme.scale_dtype),
        zero=scheme.zero,
        group=scheme.group,
        block=scheme.block,
        is_float=scheme.is_float,
        nibbles=scheme.nibbles,
        outputs=outputs,
        gated=gated,
    )
    order = None
    if source.order is not None:
        order = functional.pad(torch.from_numpy(source.order), (0, padding), value=-1)
        order = order.where(order >= 0, source.inputs).to(device)
    return QuantisedPiece(codes, outputs, gated, bias, rows, panels, order)


def _stored_rows(outputs: int, gated: bool) -> Tensor:
    """The rows of each panel, as [panels, 8, 4]. The last output's are repeated to fill it."""
    width = _PANEL // 2 if gated else _PANEL
    rows = torch.arange(outputs + -outputs % width).clamp(max=outputs - 1).view(-1, width)
    if gated:
        rows = torch.cat([rows, outputs + rows], 1)
    return rows.view(-1, 4, 8).mT


def _pack(codes: Tensor, bits: int) -> Tensor:
    """[panels, 8, 4, slabs * SLAB] codes as [panels, slabs, bits, 128] words."""
    by_lane = codes.int().unflatten(3, (-1, 4, SLAB // 4))
    planes, lowest = [], 0
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        values = (by_lane >> lowest & (1 << width) - 1).unflatten(5, (width, 16 // width, 2))
        places = torch.arange(0, 32, width, dtype=torch.int32, device=codes.device)
        planes.append((values << places.view(2, -1).T).sum((6, 7), dtype=torch.int32))
        lowest += width
    return torch.cat(planes, 5).permute(0, 3, 5, 1, 4, 2).flatten(3)


def _headers(source: Quantised, stored: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """[panels, headers, bytes], and where the minimums, the factors and the offsets start."""
    block, group = source.scheme.block, source.scheme.group
    count = -(-source.codes.shape[1] // _HEADER)

    def as_bytes(plane: Tensor | None, inputs_each: int) -> Tensor:
        if plane is None:
            return torch.zeros(len(stored), count, 0, dtype=torch.int8)
        by_panel = padded(plane, count * _HEADER // inputs_each)[stored.flatten(1)]
        return by_panel.mT.reshape(len(stored), count, -1).contiguous().view(torch.int8)

    _, *planes = host_planes(source)
    parts = list(map(as_bytes, planes, (block, block, group, group)))
    sizes = [part.shape[2] for part in parts]
    starts = zip(accumulate(sizes), sizes[1:], strict=False)
    minimums, factors, offsets = (start if size else 0 for start, size in starts)
    return torch.cat(parts, 2), (minimums, factors, offsets)
