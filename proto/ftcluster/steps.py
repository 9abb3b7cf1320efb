"""What travels down the pipeline and back. `ftcluster.codec` puts it on the wire."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcluster.sampling import Sampling

# The residual stream: [tokens of all rows, spec.stream_size]. int16 holds the bits of bfloat16.
Activations = NDArray[np.float32 | np.float16 | np.int16]

# The one error in a StepResult that is no fault of the request.
NOT_FINITE = (
    "the model's logits are not finite (NaN or infinity): its weights may be damaged, "
    "or it overflows float16 and needs `dtype: bfloat16`"
)


@dataclass(frozen=True)
class SequenceStart:
    """All that the sampler must know of a sequence. It travels with its first sampling row."""

    sequence: int
    history: array[int]  # the prompt, and any output so far
    prompt_length: int
    sampling: Sampling
    output_index: int = 0
    end_ids: tuple[int, ...] = ()  # banned until there are min_new_tokens
    min_new_tokens: int = 0
    top: int = 0  # how many of the likeliest tokens to report at each position
    branches: int = 0  # for beam search: report this many continuations, and draw nothing
    grammar: str = ""  # that the output must follow, as llguidance takes it
    longest: int = 0  # the length at which it will be stopped, which shows what drafts can gain


class Span(NamedTuple):
    """The first tokens of a prompt, where they must share a step and bypass the prefix cache."""

    length: int = 0
    anchor: int = 0  # only a stage reads it: see ftcluster.spec.PrefixMarks


class Row(NamedTuple):
    """A run of one sequence's positions."""

    sequence: int
    start: int  # the position of tokens[0]
    tokens: array[int]
    blocks: array[int]  # the KV blocks of positions 0 to end - 1
    samples: int = 0  # how many trailing positions are sampled
    span: int = 0  # with `anchor`, the sequence's Span
    anchor: int = 0
    slot: int = 0  # of its recurrent state, which a row that starts at position 0 clears
    long: int = 0  # 1 if the sequence has outgrown ModelSpec.long_after
    drafts: int = 0  # how many draft tokens the last stage may propose to follow it
    # 1 if it stands for what the step before it samples and proposes, on a pipeline of one stage.
    # Then its start and the number of its tokens are only bounds, and the stage fills them in.
    ahead: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass
class Step:
    """One unit of work for every stage. A stage removes the rows of stopped sequences."""

    epoch: int
    number: int  # 0 is the probe that proves a new pipeline; the engine counts from 1
    rows: list[Row]
    copies: list[tuple[int, int]] = field(default_factory=list)  # KV blocks: (from, to)
    starts: list[SequenceStart] = field(default_factory=list)
    activations: Activations | None = None  # None on the way to the first stage
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # slots: (from, to)


class Candidate(NamedTuple):
    token: int
    logprob: float  # the model's own, before temperature and penalties


class SampledToken(NamedTuple):
    """The token that follows a position: drawn, or, inside the prompt, the prompt's own."""

    token: int
    logprob: float
    top: tuple[Candidate, ...] = ()
    branches: tuple[tuple[Candidate, float], ...] = ()  # each with its logprob after penalties


@dataclass
class StepResult:
    epoch: int
    number: int
    # By sequence, for rows that were not dropped. None follows a draft token that was wrong.
    sampled: dict[int, list[SampledToken]]
    errors: dict[int, str] = field(default_factory=dict)  # why a sequence cannot go on
    drafts: dict[int, array[int]] = field(default_factory=dict)  # proposed to follow `sampled`


@dataclass
class Stop:
    epoch: int
    last_steps: dict[int, int]  # for each ended sequence, the last step that holds it
