"""What experience says of guesses and of costs. Both forget, so that a verdict is tried again."""

from collections import deque
from collections.abc import Hashable
from statistics import median_low

import numpy as np

_PRIOR_WEIGHT, _MEMORY = 4, 64  # in outcomes
_DRIFT = 0.0005
_SAMPLES, _STALE_AFTER = 5, 200  # in steps
# Beyond the sizes that have been timed, a row is taken to cost this share of what it cost so far,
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


class Timings:
    """The typical time of each kind of work that was done lately. A step's kind is its size."""

    def __init__(self) -> None:
        self._step = 0
        self._samples: dict[Hashable, deque[float]] = {}
        self._typical: dict[Hashable, tuple[float, int]] = {}

    def add_step(self, tokens: int, seconds: float) -> None:
        self._step += 1
        self.add(tokens, seconds)

    def add(self, kind: Hashable, seconds: float) -> None:
        if not self.of(kind):
            self._samples[kind] = deque(maxlen=_SAMPLES)
        self._samples[kind].append(seconds)
        self._typical[kind] = median_low(self._samples[kind]), self._step

    def of(self, kind: Hashable) -> float:
        """0 if it is unknown."""
        seconds, step = self._typical.get(kind, (0.0, 0))
        return seconds if self._step - step < _STALE_AFTER else 0.0

    def steps(self, sizes: range) -> list[float]:
        """The time of a step of each size. That of the first must be known."""
        known = [size for size in sizes if self.of(size)]
        times = [self.of(size) for size in known]
        slope = (times[-1] - times[0]) / max(1, known[-1] - known[0])
        row = max(_OF_THE_SLOPE * slope, _OF_A_STEP * times[0])
        far = times[-1] + row * (sizes.stop - known[-1])
        return np.interp(sizes, [*known, sizes.stop], [*times, far]).tolist()
