"""Weight matrices: as they come from a checkpoint, and as a back end holds them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcluster.formats import Quantised


class Dense(NamedTuple):
    """Rows of a matrix on the host, [out, in] of any float dtype."""

    values: Tensor
    held_as: torch.dtype  # a float dtype, or int8

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


Source = Dense | Quantised


class Rows(NamedTuple):
    """A projection on the host."""

    source: Source
    bias: Tensor | None = None

    def unweave(self, *runs: int) -> list[Rows]:
        """The projections whose rows take turns in this one, so many at a time."""
        turns = torch.arange(self.source.shape[0]).view(-1, sum(runs))
        return [self._take(rows.flatten()) for rows in turns.split(runs, dim=1)]

    def _take(self, rows: Tensor) -> Rows:
        source, bias = self.source, None if self.bias is None else self.bias[rows]
        if isinstance(source, Dense):
            return Rows(source._replace(values=source.values[rows]), bias)
        return Rows(source.take_rows(rows.numpy()), bias)


@dataclass(frozen=True)
class Piece:
    """Rows of one format and their bias, in the layout that their back end likes."""

    data: Tensor
    outputs: int  # columns of the result: half of the rows if gated
    gated: bool
    bias: Tensor | None


@dataclass(frozen=True)
class Matrix:
    """It has several pieces only if its rows differ in format. If it is gated: gate, then up.

    A stack is `count` matrices of one shape and format. Each of its pieces holds all of them.
    """

    pieces: tuple[Piece, ...]
    outputs: int
    inputs: int
    dtype: torch.dtype  # the model's, however the pieces hold their rows
    gated: bool
    count: int = 1


def joined(parts: Sequence[Rows]) -> Iterator[Rows]:
    """Join each part to those beside it that have its format. All have a bias, or none has."""
    run = [parts[0]]
    for part in parts[1:]:
        if not _joins_with(run[0].source, part.source):
            yield _join(run)
            run = []
        run.append(part)
    yield _join(run)


def host_planes(source: Quantised) -> list[Tensor | None]:
    """Codes, scales, minimums, factors and offsets, with the floats in their scheme's dtype."""

    def stored(array: NDArray[Any]) -> Tensor:
        plane, dtype = torch.from_numpy(array).contiguous(), source.scheme.scale_dtype
        if not plane.is_floating_point():
            return plane
        if dtype == "exponent":
            return (plane.frexp().exponent + 127).to(torch.uint8)
        return plane.to(getattr(torch, dtype))

    arrays = source.codes, source.scales, source.minimums, source.factors, source.offsets
    return [None if array is None else stored(array) for array in arrays]


def dequantise(source: Quantised) -> Tensor:
    """The float32 matrix that a Quantised stands for."""
    scheme, codes = source.scheme, torch.from_numpy(source.codes)
    if scheme.is_float:
        values = codes.view(torch.float8_e4m3fn).float()
    elif scheme.table:
        values = torch.tensor(scheme.table)[codes.long()].float()
    else:
        values = codes.float() - scheme.zero

    def spread(plane: NDArray[Any] | None, step: int) -> Tensor:
        if plane is None:
            return torch.ones(())
        return torch.from_numpy(plane).repeat_interleave(step, 1)[:, : codes.shape[1]]

    scales, minimums = spread(source.scales, scheme.block), spread(source.minimums, scheme.block)
    factors, offsets = spread(source.factors, scheme.group), spread(source.offsets, scheme.group)
    if scheme.nibbles:
        factors, offsets = offsets & 15, offsets >> 4
    weight = scales * factors * values
    if scheme.minimums or scheme.offsets:
        weight -= (minimums if scheme.minimums else scales) * offsets
    if source.order is None:
        return weight
    order = torch.from_numpy(source.order)
    return weight[:, order.argsort()[-source.inputs :]]  # the padding sorts first


def _joins_with(one: Source, other: Source) -> bool:
    if isinstance(one, Dense):
        return isinstance(other, Dense) and one.held_as == other.held_as
    return isinstance(other, Quantised) and one.stacks_with(other)


def _join(run: list[Rows]) -> Rows:
    if len(run) == 1:
        return run[0]
    biases = [part.bias for part in run if part.bias is not None]
    bias = torch.cat(biases) if biases else None
    if dense := [part.source for part in run if isinstance(part.source, Dense)]:
        return Rows(Dense(torch.cat([source.values for source in dense]), dense[0].held_as), bias)
    quantised = [part.source for part in run if isinstance(part.source, Quantised)]
    return Rows(Quantised.stack(quantised), bias)
