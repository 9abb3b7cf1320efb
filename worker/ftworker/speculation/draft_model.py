"""A draft model's view of the sequences: a window on the latest tokens of each.

The windows are in a small KV cache of its own. So a long context costs the draft no more than a
short one, a prompt is read only once its stream wants draft tokens, and nothing has to follow a
sequence from one plan to the next.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ftcluster.drafts import FREE_ROWS, DraftCache
from ftcluster.spec import blocks_for
from ftcluster.steps import Row, SampledToken
from ftworker.history import History

# A window opens with the sequence's own first tokens, on which attention learns to rest.
_SINKS = 4


class Predictor(Protocol):
    def predict(self, rows: list[Row], histories: list[History]) -> list[SampledToken]:
        """Run the rows. For those that sample, draw the token that comes next in the history."""


@dataclass
class _Window:
    blocks: array[int]
    skipped: int  # of the sequence's tokens, after its sinks
    cached: array[int] = field(default_factory=lambda: array("i"))
    settled: int = 0  # of the cached tokens, those that are known to be no draft tokens


class DraftModel:
    """`forget` may be called from another thread, for a sequence that no step holds."""

    def __init__(self, predictor: Predictor, cache: DraftCache, vocab_size: int) -> None:
        self._predictor, self._length, self._vocab_size = predictor, cache.tokens, vocab_size
        size = blocks_for(cache.tokens)
        self._free = [array("i", range(n * size, (n + 1) * size)) for n in range(cache.windows)]
        self._windows: dict[int, _Window] = {}

    def open(self, history: History) -> int | None:
        """Before a round of guesses: the tokens that it has yet to read, or None if it is full."""
        sequence, length = history.start.sequence, len(history.tokens)
        window = self._windows.get(sequence)
        if window is None and not self._free:
            return None
        if window is None or length - window.skipped + FREE_ROWS > self._length:
            blocks = window.blocks if window else self._free.pop(0)
            window = self._windows[sequence] = _Window(blocks, max(0, length - self._length // 2))

        unsettled = self._seen(window, history, window.settled)[:-1]
        for token, cached in zip(unsettled, window.cached[window.settled :], strict=False):
            if token != cached:
                break
            window.settled += 1
        del window.cached[window.settled :]
        return length - window.skipped - window.settled

    def read(self, history: History, most: int) -> None:
        """Take in so many of the tokens that it has yet to read, which must leave one."""
        self._predictor.predict([self._row(history, most, samples=0)], [history])

    def guess(self, histories: Sequence[History]) -> list[SampledToken]:
        """The token after each history's last, drawn as the model will draw it."""
        rows = [self._row(history, self._length, samples=1) for history in histories]
        return self._predictor.predict(rows, list(histories))

    def forget(self, sequence: int) -> None:
        if window := self._windows.pop(sequence, None):
            self._free.insert(0, window.blocks)

    def _row(self, history: History, most: int, samples: int) -> Row:
        sequence = history.start.sequence
        window = self._windows[sequence]
        start = len(window.cached)
        tokens = self._seen(window, history, start)[:most]
        window.cached += tokens
        # One model's table may have more padding than the other's.
        known = array("i", [token if token < self._vocab_size else 0 for token in tokens])
        return Row(sequence, start, known, window.blocks[: blocks_for(len(window.cached))], samples)

    def _seen(self, window: _Window, history: History, start: int) -> array[int]:
        """The window's tokens, from its position `start` on."""
        tokens = history.tokens
        return tokens[start:_SINKS] + tokens[max(start, _SINKS) + window.skipped :]
