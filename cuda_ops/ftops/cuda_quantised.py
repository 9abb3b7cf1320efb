"""How a quantised matrix is stored on a GPU. csrc/cuda/codes.cuh describes the layout."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ftcluster.formats import Quantised
from ftops.cuda_matrix import padded
from ftops.matrix import Piece, host_planes

SLAB = 128  # inputs

_CHUNK_CODES = 1 << 24  # packed at a time, so that loading needs little more than the weights


class Planes(NamedTuple):
    """As csrc/cuda/kernels.h takes them."""

    codes: Tensor
    scales: Tensor | None
    minimums: Tensor | None
    factors: Tensor | None
    offsets: Tensor | None
    table: Tensor | None
    zero: int
    group: int
    block: int
    is_float: bool
    nibbles: bool


@dataclass(frozen=True)
class QuantisedPiece(Piece):
    planes: Planes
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


def store_quantised(
    source: Quantised, bias: Tensor | None, gated: bool, device: torch.device
) -> QuantisedPiece:
    scheme, (rows, columns) = source.scheme, source.codes.shape
    padding = -columns % SLAB
    slabs = (columns + padding) // SLAB
    codes = torch.zeros(rows, slabs, 4 * scheme.bits, dtype=torch.int32, device=device)
    step = max(1, _CHUNK_CODES // columns)
    for start in range(0, rows, step):
        chunk = torch.from_numpy(source.codes[start : start + step]).to(device)
        codes[start : start + step] = _pack(functional.pad(chunk, (0, padding)), scheme.bits)

    def by_input(plane: Tensor | None, inputs_each: int) -> Tensor | None:
        if plane is None:
            return None
        plane = plane.view(torch.int8) if plane.dtype == torch.uint8 else plane
        missing = -(-slabs * SLAB // inputs_each) - plane.shape[1]
        return functional.pad(plane.to(device), (0, missing)).T.contiguous()

    _, scales, minimums, factors, offsets = host_planes(source)
    table = torch.tensor(scheme.table, dtype=torch.int8).to(device) if scheme.table else None
    planes = Planes(
        codes,
        by_input(scales, scheme.block),
        by_input(minimums, scheme.block),
        by_input(factors, scheme.group),
        by_input(offsets, scheme.group),
        table,
        zero=scheme.zero,
        group=scheme.group,
        block=scheme.block,
        is_float=scheme.is_float,
        nibbles=scheme.nibbles,
    )
    order = None
    if source.order is not None:
        order = functional.pad(torch.from_numpy(source.order), (0, padding), value=-1)
        order = order.where(order >= 0, source.inputs).to(device)
    return QuantisedPiece(codes, rows // 2 if gated else rows, gated, bias, planes, order)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """[rows, slabs * SLAB] codes as [rows, slabs, 4 * bits] words."""
    by_lane = codes.int().unflatten(1, (-1, SLAB // 16, 4, 4)).transpose(2, 3).flatten(3)
    planes, lowest = [], 0
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        values = (by_lane >> lowest & (1 << width) - 1).unflatten(3, (width, 16 // width, 2))
        places = torch.arange(0, 32, width, dtype=torch.int32, device=codes.device)
        words = (values << places.view(2, -1).T).sum((4, 5), dtype=torch.int32)
        planes.append(words.flatten(2))
        lowest += width
    return torch.cat(planes, 2)
