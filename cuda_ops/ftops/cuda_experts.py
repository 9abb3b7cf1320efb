"""A stack of matrices on a GPU. It is one tall matrix, which the few-row kernels read in tiles."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ftops.cuda_matrix import DensePiece
from ftops.cuda_quantised import QuantisedPiece
from ftops.matrix import Piece


class Tiles(NamedTuple):
    """As csrc/cuda/kernels.h takes them."""

    tiles: Tensor | None
    pairs: Tensor | None
    rows: int


NO_TILES = Tiles(None, None, 0)


def on_host(piece: Piece) -> Piece:
    def moved(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value.cpu() for name, value in values.items() if isinstance(value, Tensor)}

    if isinstance(piece, QuantisedPiece):
        planes = piece.planes._replace(**moved(piece.planes._asdict()))
        piece = replace(piece, data=planes.codes, planes=planes)
    return replace(piece, **moved({each.name: getattr(piece, each.name) for each in fields(piece)}))


def stack_pieces(pieces: Sequence[Piece], device: torch.device) -> Piece:
    def along(axis: int, tensors: Sequence[Tensor | None]) -> Any:
        present = [tensor for tensor in tensors if tensor is not None]
        return torch.cat(_evened(present), axis).to(device) if present else None

    data, bias = along(0, [p.data for p in pieces]), along(0, [p.bias for p in pieces])
    if dense := [piece for piece in pieces if isinstance(piece, DensePiece)]:
        return replace(dense[0], data=data, bias=bias, scales=along(0, [p.scales for p in dense]))

    quantised = [piece for piece in pieces if isinstance(piece, QuantisedPiece)]
    first = quantised[0]
    by_input = {
        name: along(1, [getattr(piece.planes, name) for piece in quantised])
        for name in ("scales", "minimums", "factors", "offsets")
    }
    planes = first.planes._replace(codes=data, table=along(0, [first.planes.table]), **by_input)
    order = along(0, [p.order.long()[None] for p in quantised if p.order is not None])
    return replace(first, data=data, bias=bias, planes=planes, order=order)


def _evened(tensors: list[Tensor]) -> list[Tensor]:
    """Padded with zeros to one shape. Under activation order, a rank's experts differ in width."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def padding(tensor: Tensor) -> list[int]:
        axes = reversed(range(tensor.ndim))
        return [width for axis in axes for width in (0, shape[axis] - tensor.shape[axis])]

    return [t if list(t.shape) == shape else functional.pad(t, padding(t)) for t in tensors]
