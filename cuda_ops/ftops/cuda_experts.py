"""A stack of matrices on a GPU. It is one tall matrix, which the kernels read in tiles."""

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
        panels = piece.panels._replace(**moved(piece.panels._asdict()))
        piece = replace(piece, data=panels.codes, panels=panels)
    return replace(piece, **moved({each.name: getattr(piece, each.name) for each in fields(piece)}))


def stack_pieces(pieces: Sequence[Piece], device: torch.device) -> Piece:
    def joined(tensors: Sequence[Tensor | None]) -> Any:
        present = [tensor for tensor in tensors if tensor is not None]
        return torch.cat(_evened(present)).to(device) if present else None

    data, bias = joined([p.data for p in pieces]), joined([p.bias for p in pieces])
    if dense := [piece for piece in pieces if isinstance(piece, DensePiece)]:
        return replace(dense[0], data=data, bias=bias, scales=joined([p.scales for p in dense]))

    quantised = [piece for piece in pieces if isinstance(piece, QuantisedPiece)]
    first, headers = quantised[0], joined([p.panels.headers for p in quantised])
    panels = first.panels._replace(codes=data, headers=headers, table=joined([first.panels.table]))
    order = joined([p.order.long()[None] for p in quantised if p.order is not None])
    rows = len(pieces) * first.rows
    return replace(first, data=data, bias=bias, rows=rows, panels=panels, order=order)


def _evened(tensors: list[Tensor]) -> list[Tensor]:
    """Padded with zeros to one shape. Under activation order, a rank's experts differ in width."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def padding(tensor: Tensor) -> list[int]:
        axes = reversed(range(tensor.ndim))
        return [width for axis in axes for width in (0, shape[axis] - tensor.shape[axis])]

    return [t if list(t.shape) == shape else functional.pad(t, padding(t)) for t in tensors]
