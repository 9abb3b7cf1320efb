"""What experience says of guesses and of costs. Both forget, so that a verdict is tried again."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate

_PRIOR_WEIGHT, _MEMORY = 4, 64  # in outcomes
_DRIFT = 0.0005
_SAMPLES, _STALE_AFTER = 24, 200  # in steps
_PACE_SMOOTHING, _LARGEST_SURPRISE = 0.3, 1.25
# A row of a size that has not been timed is taken to cost this share of what the one before it did,
# and at least that share of a plain step. Both err towards trying the size that is unknown.
_OF_THE_SLOPE, _OF_A_STEP = 0.75, 0.03


class Odds:
    """The chance that a guess of some kind is right."""

    def __init__(self, prior: float) -> None:
        self.chance = self._prior = prior
        self._outcomes = _PRIOR_WEIGHT

    def learn(self, was_right: bool) -> None:
        self._outcomes = min(self._outcomes + 1, _MEMORY)
        self.chance += (was_right - self.chance) / self._outcomes

    def drift(self) -> None:
        """For a step in which no such guess was made."""
        self.chance += (self._prior - self.chance) * _DRIFT


@dataclass
class _Timing:
    paces: float
    step: int  # when it was last taken
    samples: int = 1


class Timings:
    """The typical time of each kind of work that was done lately. A step's kind is its size.

    A shared host's speed drifts by more than a row costs. So times are kept in units of a pace,
    which every step corrects, and one that was taken a while ago compares with the latest.
    """

    def __init__(self) -> None:
        self._step, self._pace = 0, 1.0
        self._timings: dict[Hashable, _Timing] = {}

    def add_step(self, tokens: int, seconds: float) -> None:
        self._step += 1
        surprise = self._surprise(tokens, seconds)
        self.add(tokens, seconds)
        self._pace *= surprise**_PACE_SMOOTHING

    def add(self, kind: Hashable, seconds: float) -> None:
        if not self.of(kind):
            self._timings[kind] = _Timing(seconds / self._pace, self._step)
            return
        timing = self._timings[kind]
        if timing.samples == 1:
            timing.paces = min(timing.paces, seconds / self._pace)
        else:
            timing.paces *= self._surprise(kind, seconds) ** (1 / min(timing.samples, _SAMPLES))
        timing.step, timing.samples = self._step, timing.samples + 1

    def of(self, kind: Hashable) -> float:
        """0 if it is unknown."""
        timing = self._timings.get(kind)
        is_fresh = timing and self._step - timing.step < _STALE_AFTER
        return timing.paces * self._pace if timing and is_fresh else 0.0

    def confirmed(self, kind: Hashable) -> float:
        """0 until it was timed twice. The first time is often slow, and must not rule it out."""
        return self.of(kind) if self.of(kind) and self._timings[kind].samples > 1 else 0.0

    def steps(self, sizes: range) -> list[float]:
        """The time of a step of each size that is worth a trial. The first must be known.

        Rows cost next to nothing until arithmetic overtakes memory, and then much. So an unknown
        size is judged by those below it, and trials reach twice as far as what is understood.
        """
        first = known = sizes.start
        times, row = [self.of(first)], _OF_A_STEP * self.of(first)
        understood = 0
        for extra, size in enumerate(sizes[1:], 1):
            if extra > 2 * understood + 2:
                break
            expected = times[-1] + row
            if seconds := self.confirmed(size):
                slope = (seconds - times[known - first]) / (size - known)
                known, row = size, max(_OF_THE_SLOPE * slope, _OF_A_STEP * times[0])
            if seconds or 0 < self.of(size) < _LARGEST_SURPRISE * expected:
                understood = extra
            times.append(seconds or expected)
        return list(accumulate(reversed(times), min))[::-1]  # none takes longer than a larger one

    def _surprise(self, kind: Hashable, seconds: float) -> float:
        ratio = seconds / (self.confirmed(kind) or seconds)
        return min(max(ratio, 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
