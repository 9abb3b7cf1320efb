"""The settings that choose the next token. Each is declared here, once, with its range.

The APIs' checks, a model's defaults, the wire format and a worker's checks all follow from this.
A new setting is a field here, its use in the worker's sampler, and its name in each public API.
"""

from dataclasses import dataclass, fields
from typing import Annotated, get_args

# Any product or quotient of a logit and three settings within these is finite in float32.
_SMALLEST, _LARGEST = 1e-10, 1e9


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    or_zero: bool = False

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high or (self.or_zero and value == 0)  # never NaN

    def __str__(self) -> str:
        low, high = (str(n) if isinstance(n, int) else f"{n:g}" for n in (self.low, self.high))
        return f"0, or from {low} to {high}" if self.or_zero else f"from {low} to {high}"

    def nearest(self, value: float) -> float:
        return value if value in self else min(max(value, self.low), self.high)


OFFSETS = Range(-_LARGEST, _LARGEST)  # of what is added to a logit


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy decoding."""

    temperature: Annotated[float, Range(_SMALLEST, _LARGEST, or_zero=True)] = 0.0
    top_k: Annotated[int, Range(0, 2**31 - 1)] = 0  # 0: no limit
    top_p: Annotated[float, Range(_SMALLEST, 1)] = 1.0
    min_p: Annotated[float, Range(_SMALLEST, 1, or_zero=True)] = 0.0
    seed: Annotated[int, Range(0, 2**64 - 1)] = 0
    # On ids in the prompt or the output.
    repetition_penalty: Annotated[float, Range(_SMALLEST, _LARGEST)] = 1.0
    # On ids in the output: once, and for each time that they appear.
    presence_penalty: Annotated[float, OFFSETS] = 0.0
    frequency_penalty: Annotated[float, OFFSETS] = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()


# The settings that are one number.
RANGES: dict[str, Range] = {
    field.name: note
    for field in fields(Sampling)
    for note in get_args(field.type)
    if isinstance(note, Range)
}
