"""Kernels trust their indices, so every step is checked before it gets near one."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ftcluster.codec import MalformedStep
from ftcluster.drafts import FREE_ROWS
from ftcluster.sampling import RANGES
from ftcluster.spec import ModelSpec
from ftcluster.steps import SequenceStart, Step

_MANY_IDS = 1000


@dataclass(frozen=True)
class Bounds:
    spec: ModelSpec
    blocks: int
    step_tokens: int
    step_rows: int
    max_context: int
    takes_activations: bool
    slots: int = 0


def check_step(step: Step, bounds: Bounds) -> None:
    rows, spec = step.rows, bounds.spec
    tokens = sum(len(row.tokens) for row in rows)
    _require(tokens <= bounds.step_tokens and len(rows) <= bounds.step_rows, "is too large")
    token, block = _largest([row.tokens for row in rows]), _largest([row.blocks for row in rows])
    _require(token < spec.vocab_size, "has a token outside the vocabulary")
    copied = all(0 <= each < bounds.blocks for each in chain.from_iterable(step.copies))
    _require(copied and block < bounds.blocks, "has a block outside the KV cache")
    slots = chain((row.slot for row in rows), *step.state_copies)
    _require(all(0 <= slot < max(bounds.slots, 1) for slot in slots), "has an unknown slot")
    for row in rows:
        end = row.end
        _require(row.long in (0, 1), "has a row that is neither long nor short")
        _require(0 <= row.drafts < FREE_ROWS, "has a row that asks for too many draft tokens")
        _require(end <= bounds.max_context, "has a row that runs past the context")
        _require(0 <= row.samples <= len(row.tokens), "samples more positions than a row has")
        _require(0 <= row.span <= end and 0 <= row.anchor < bounds.max_context, "cuts a span")

    shape = None if step.activations is None else step.activations.shape
    expected = (tokens, spec.stream_size) if bounds.takes_activations and rows else None
    _require(shape == expected, f"has activations of shape {shape}, not {expected}")
    for start in step.starts:
        _check_start(start, spec.vocab_size)


def _check_start(start: SequenceStart, vocabulary: int) -> None:
    sampling = start.sampling
    named = [*start.end_ids, *chain(*sampling.bad_words), *dict(sampling.logit_bias)]
    known = _largest([start.history]) < vocabulary
    _require(known and all(0 <= i < vocabulary for i in named), "names an unknown token")
    _require(0 < start.prompt_length <= len(start.history), "has a history without a prompt")
    _require(all(sampling.bad_words), "has an empty bad word")
    _require(max(start.top, start.branches) <= vocabulary, "asks for too many candidates")
    in_range = all(getattr(sampling, name) in allowed for name, allowed in RANGES.items())
    _require(in_range, "has a sampling setting out of range")


def _largest(runs: list[array[int]]) -> int:
    """A negative id counts as huge. Between steps numpy's code is cold, and slower for a few."""
    ids = array("I", b"".join(runs))
    return max(ids, default=0) if len(ids) < _MANY_IDS else int(np.frombuffer(ids, np.uint32).max())


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise MalformedStep(f"the step {complaint}")
