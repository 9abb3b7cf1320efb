"""Weight matrices: as they come from a checkpoint, and as a back end holds them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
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


@dataclass(frozen=True)
class Piece:
    """Rows of one format and their bias, in the layout that their back end likes."""

    data: Tensor
    outputs: int  # columns of the result: half of the rows if gated
    gated: bool
    bias: Tensor | None


@dataclass(frozen=True)
class Matrix:
    """It has several pieces only if its rows differ in format. If it is gated: gate, then up."""

    pieces: tuple[Piece, ...]
    outputs: int
    inputs: int
    dtype: torch.dtype  # the model's, however the pieces hold their rows
    gated: bool


def stacked(sources: Sequence[Source]) -> Iterator[Source]:
    """Join each source to those beside it that have its format."""
    run = [sources[0]]
    for source in sources[1:]:
        if not _stacks_with(run[0], source):
            yield _stack(run)
            run = []
        run.append(source)
    yield _stack(run)


def host_planes(source: Quantised) -> list[Tensor | None]:
    """Codes, scales, minimums, factors and offsets, with the floats in their scheme's dtype."""
    dtype = getattr(torch, source.scheme.scale_dtype)
    arrays = source.codes, source.scales, source.minimums, source.factors, source.offsets
    tensors = [None if array is None else torch.from_numpy(array).contiguous() for array in arrays]
    return [t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors]


def _stacks_with(one: Source, other: Source) -> bool:
    if isinstance(one, Dense):
        return isinstance(other, Dense) and one.held_as == other.held_as
    return isinstance(other, Quantised) and one.stacks_with(other)


def _stack(run: list[Source]) -> Source:
    if len(run) == 1:
        return run[0]
    if dense := [source for source in run if isinstance(source, Dense)]:
        return Dense(torch.cat([source.values for source in dense]), dense[0].held_as)
    return Quantised.stack([source for source in run if isinstance(source, Quantised)])
