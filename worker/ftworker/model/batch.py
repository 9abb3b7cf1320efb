"""A step's rows as the index tensors that the ops take."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcluster.spec import BLOCK_TOKENS, ModelSpec
from ftcluster.steps import Row
from ftops.ops import Paging


class Batch(NamedTuple):
    tokens: Tensor  # [T]
    rotary_positions: Tensor  # [T, streams]
    sampled: Tensor  # [S]: which of the T tokens are followed by a pick
    paging: Paging


def make_batch(spec: ModelSpec, rows: list[Row], device: torch.device) -> Batch:
    lengths = [len(row.tokens) for row in rows]
    row_starts = np.cumsum([0, *lengths])
    row_of = np.repeat(np.arange(len(rows)), lengths)
    starts, samples, spans, anchors = np.array(
        [(row.start, row.samples, row.span, row.anchor) for row in rows]
    )[row_of].T
    index = np.arange(row_starts[-1])
    positions = starts + index - row_starts[row_of]

    tables = np.zeros((len(rows), max(len(row.blocks) for row in rows)), np.int32)
    for table, row in zip(tables, rows, strict=True):
        table[: len(row.blocks)] = row.blocks
    slots = tables[row_of, positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS

    streams = [positions]
    if spec.prefix_marks:
        past_span = np.maximum(positions - spans + 1, 0)
        streams = [np.where(past_span, anchors, positions), past_span]

    def send(values: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(device)

    visible = np.maximum(positions + 1, spans)
    return Batch(
        tokens=send(np.concatenate([row.tokens for row in rows])),
        rotary_positions=send(np.stack(streams, axis=1)),
        sampled=send(np.flatnonzero(index >= row_starts[row_of + 1] - samples)),
        paging=Paging(*map(send, (row_starts, tables, positions, visible, slots))),
    )
