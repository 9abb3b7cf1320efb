"""A step's rows as the index tensors that the ops take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ftcluster.spec import BLOCK_TOKENS, ModelSpec
from ftcluster.steps import Row
from ftops.ops import Paging


class Indices(NamedTuple):
    """A batch while it is still on the host. `Batch` and `Paging` describe the fields."""

    tokens: NDArray[np.int32]
    rotary_positions: NDArray[np.int32]
    row_starts: NDArray[np.int32]
    positions: NDArray[np.int32]
    visible: NDArray[np.int32]
    slots: NDArray[np.int32]
    block_tables: NDArray[np.int32]


class Batch(NamedTuple):
    tokens: Tensor  # [T]
    rotary_positions: Tensor  # [T, streams]
    paging: Paging

    @classmethod
    def of(cls, indices: Sequence[Tensor]) -> "Batch":
        """From the fields of `Indices`, once they are on the device."""
        tokens, rotary_positions, row_starts, positions, visible, slots, tables = indices
        return cls(tokens, rotary_positions, Paging(row_starts, tables, positions, visible, slots))


def index_rows(spec: ModelSpec, rows: list[Row]) -> Indices:
    lengths = [len(row.tokens) for row in rows]
    row_starts = np.cumsum([0, *lengths])
    row_of = np.repeat(np.arange(len(rows)), lengths)
    starts, spans, anchors = np.array([(row.start, row.span, row.anchor) for row in rows])[row_of].T
    positions = starts + np.arange(row_starts[-1]) - row_starts[row_of]

    tables = np.zeros((len(rows), max(len(row.blocks) for row in rows)), np.int32)
    for table, row in zip(tables, rows, strict=True):
        table[: len(row.blocks)] = row.blocks
    slots = tables[row_of, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS

    streams = [positions]
    if spec.prefix_marks:
        past_span = np.maximum(positions - spans + 1, 0)
        streams = [np.where(past_span, anchors, positions), past_span]

    tokens = np.concatenate([row.tokens for row in rows])
    visible = np.maximum(positions + 1, spans)
    fields = (tokens, np.stack(streams, axis=1), row_starts, positions, visible, slots, tables)
    return Indices(*(field.astype(np.int32, copy=False) for field in fields))
