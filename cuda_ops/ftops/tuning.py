"""Which of several kernels runs an op: one that is right on this device, and then the fastest.

An op with a choice describes its work as a `Problem`, and asks the `Tuner` for a `Variant`.
`ftops.check` forces each variant in turn to find those that are wrong. A worker's warm-up times the
others. Until then, and wherever timing fails, the problem's own best guess stands.
"""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

log = logging.getLogger(__name__)

Size = TypeVar("Size")

_MARGIN = 0.97  # of an earlier variant's time, which a later one must beat: less may be noise


class Variant(NamedTuple):
    kernel: str
    shape: int = 0  # of its launch, in the kernel's own unit

    def __str__(self) -> str:
        return f"{self.kernel}/{self.shape}" if self.shape else self.kernel


class Problem(ABC, Generic[Size]):
    """An op on operands of one shape. Its steps fall into a few sizes, each with its own choice."""

    plain: Variant  # takes every size, with none of our code for the tensor cores

    @property
    @abstractmethod
    def name(self) -> str:
        """All that bears on the choice, except the size."""

    @abstractmethod
    def variants(self, size: Size) -> Sequence[Variant]:
        """Those that may be the fastest, with the best guess first."""

    @abstractmethod
    def sizes(self, largest: Size) -> Iterable[Size]:
        """Those to time."""

    @abstractmethod
    def trial(self, size: Size) -> Callable[[Variant], object]:
        """Runs a variant on made-up inputs, and changes nothing."""


class Stopwatch(Protocol):
    @property
    def is_usable(self) -> bool: ...

    def seconds(self, run: Callable[[], object]) -> float: ...


@dataclass
class Timing:
    stopwatch: Stopwatch
    seconds_left: float
    tried: set[str] = field(default_factory=set)


class Tuner:
    def __init__(self) -> None:
        self.wrong: dict[str, str] = {}  # kernels that are never chosen, and why
        self.choices: dict[str, str] = {}  # the fastest variant, by problem and size
        self._offered: list[Variant] | None = None  # a list only while one is forced
        self._forced: Variant | None = None
        self._timing: Timing | None = None

    def choose(self, problem: Problem[Size], size: Size) -> Variant:
        usable = self._usable(problem, size)
        if self._offered is not None:
            self._offered += [each for each in usable if each != problem.plain]
            return next((each for each in usable if each == self._forced), problem.plain)
        self.tune(problem, size)
        return self._chosen(problem, size, usable) or usable[0]

    @contextmanager
    def forcing(self, variant: Variant | None) -> Iterator[list[Variant]]:
        """Use this variant where it applies, and plain ones elsewhere. Lists all that apply."""
        self._forced, self._offered = variant, []
        try:
            yield self._offered
        finally:
            self._forced = self._offered = None

    def variants_of(self, run: Callable[[], object]) -> list[Variant]:
        """Those that could serve `run`, besides the plain ones."""
        with self.forcing(None) as offered:
            run()
        return list(dict.fromkeys(offered))

    @contextmanager
    def timing(self, stopwatch: Stopwatch, seconds: float) -> Iterator[Timing]:
        """Time each problem that comes up, at the sizes that have no choice, for about so long."""
        self._timing = Timing(stopwatch, seconds)
        try:
            yield self._timing
        finally:
            self._timing = None

    def tune(self, problem: Problem[Size], largest: Size) -> None:
        """Does nothing outside `timing`."""
        timing = self._timing
        if timing is None or not timing.stopwatch.is_usable:
            return
        for size in problem.sizes(largest):
            usable, key = self._usable(problem, size), _key(problem, size)
            is_open = len(usable) > 1 and not self._chosen(problem, size, usable)
            if not is_open or key in timing.tried or timing.seconds_left <= 0:
                continue
            timing.tried.add(key)
            began, self._timing = time.monotonic(), None  # a trial may run other problems
            try:
                if best := _fastest(timing.stopwatch, problem.trial(size), usable, key):
                    self.choices[key] = str(best)
            except torch.OutOfMemoryError:
                log.info("no memory is left to time %s", key)
            finally:
                self._timing = timing
                timing.seconds_left -= time.monotonic() - began

    def _usable(self, problem: Problem[Size], size: Size) -> list[Variant]:
        right = [each for each in problem.variants(size) if each.kernel not in self.wrong]
        return right or [problem.plain]

    def _chosen(self, problem: Problem[Size], size: Size, usable: list[Variant]) -> Variant | None:
        name = self.choices.get(_key(problem, size))
        return next((each for each in usable if str(each) == name), None)


def _key(problem: Problem[Any], size: object) -> str:
    return f"{problem.name}, at {size}"


def _fastest(
    stopwatch: Stopwatch, trial: Callable[[Variant], object], variants: list[Variant], key: str
) -> Variant | None:
    best, least = None, math.inf
    for variant in variants:
        try:
            seconds = stopwatch.seconds(partial(trial, variant))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.warning("the %s kernel cannot run %s: %s", variant, key, error)
            continue
        if seconds < _MARGIN * least:
            best, least = variant, seconds
    return best
