"""A step's rows as the index tensors that the ops take."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ftcluster.spec import BLOCK_TOKENS, ModelSpec, Rotary
from ftcluster.steps import Row
from ftops.ops import Paging, Rotation, chunks_of

# Sums a tensor over a stage's ranks, in place.
Reduce = Callable[[Tensor], Tensor]


def unreduced(x: Tensor) -> Tensor:
    """The Reduce of a stage of one rank."""
    return x


class Indices(NamedTuple):
    """A batch while it is still on the host. `Batch` and `Paging` describe the fields."""

    tokens: NDArray[np.int32]
    rotary_positions: NDArray[np.int32]
    row_starts: NDArray[np.int32]
    positions: NDArray[np.int32]
    visible: NDArray[np.int32]
    slots: NDArray[np.int32]
    states: NDArray[np.int32]
    rotary_tables: NDArray[np.int32]
    block_tables: NDArray[np.int32]


class SampledPositions(NamedTuple):
    """The tokens of a step that reach the head."""

    tokens: Tensor  # [S]: their numbers among the step's tokens
    paging: Paging  # as if the step had no others


class Context(NamedTuple):
    """What the layers need of a step, besides the residual stream."""

    paging: Paging
    rotations: Mapping[Rotary, Rotation]
    reduce: Reduce
    kept: SampledPositions | None = None  # the other tokens go no further than the cache

    @property
    def kept_paging(self) -> Paging:
        return self.kept.paging if self.kept else self.paging

    def keep(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.kept.tokens) if self.kept else x


class Batch(NamedTuple):
    tokens: Tensor  # [T]
    rotary_positions: Tensor  # [T, streams]
    rotary_tables: Tensor  # [T]: 1 in a long sequence, and else 0
    paging: Paging

    @classmethod
    def of(cls, indices: Sequence[Tensor], rows: Sequence[Row] = ()) -> Batch:
        """From the fields of `Indices`, once they are on the device. A graph has no fixed rows."""
        tokens, rotary_positions, row_starts, *rest = indices
        positions, visible, slots, states, rotary_tables, block_tables = rest
        chunks = chunks_of((row.start, row.end, row.span) for row in rows)
        paging = Paging(row_starts, block_tables, positions, visible, slots, states, chunks)
        return cls(tokens, rotary_positions, rotary_tables, paging)


def sampled_tokens(rows: list[Row]) -> NDArray[np.int32]:
    ends = accumulate(len(row.tokens) for row in rows)
    runs = (range(end - row.samples, end) for row, end in zip(rows, ends, strict=True))
    return np.fromiter(chain.from_iterable(runs), np.int32)


def sampled_rows(rows: list[Row]) -> list[Row]:
    """Each row cut down to its sampled positions, which may leave it empty."""
    return [
        row._replace(
            start=row.end - row.samples, tokens=row.tokens[len(row.tokens) - row.samples :]
        )
        for row in rows
    ]


def index_rows(spec: ModelSpec, rows: list[Row]) -> Indices:
    """Without numpy's arithmetic, which takes longer to come from memory than this takes to run."""
    tokens, positions, visible, slots, tables, rotary, long = (array("i") for _ in range(7))
    states = array("i", [row.slot for row in rows])
    row_starts, width = array("i", [0]), max(len(row.blocks) for row in rows)
    two_streams = spec.prefix_marks is not None
    for row in rows:
        own, blocks, span = range(row.start, row.end), row.blocks, row.span
        tokens += row.tokens
        row_starts.append(len(tokens))
        positions.extend(own)
        long.extend([row.long] * len(own))
        visible.extend([at + 1 if at >= span else span for at in own])
        slots.extend([blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in own])
        tables += blocks
        tables.frombytes(bytes((width - len(blocks)) * tables.itemsize))
        if two_streams:
            for at in own:
                rotary.extend((at, 0) if at < span else (row.anchor, at - span + 1))

    def vector(values: array[int]) -> NDArray[np.int32]:
        return np.frombuffer(values, np.int32)

    streams = vector(rotary).reshape(-1, 2) if two_streams else vector(positions)[:, None]
    return Indices(
        tokens=vector(tokens),
        rotary_positions=streams,
        row_starts=vector(row_starts),
        positions=vector(positions),
        visible=vector(visible),
        slots=vector(slots),
        states=vector(states),
        rotary_tables=vector(long),
        block_tables=vector(tables).reshape(-1, width),
    )
