"""A draft model's view of the sequences: a window on the latest tokens of each.

The windows are in a small KV cache of its own. So a long context costs the draft no more than a
short one, a prompt is read only once its stream wants draft tokens, and nothing has to follow a
sequence from one plan to the next. A window outlasts its sequence, so that the next turn of a
conversation finds most of its tokens there.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import starmap, takewhile
from operator import eq
from typing import Protocol

from ftcluster.drafts import FREE_ROWS, DraftCache
from ftcluster.spec import BLOCK_TOKENS, blocks_for
from ftcluster.steps import Row, SampledToken
from ftworker.history import History

# A window opens with the sequence's own first tokens, on which attention learns to rest.
_SINKS = 4


class Predictor(Protocol):
    def predict(self, rows: list[Row], histories: list[History]) -> list[SampledToken]:
        """Run the rows. For those that sample, draw the token that comes next in the history."""


@dataclass(eq=False)
class _Window:
    blocks: array[int]
    skipped: int = 0  # of the sequence's tokens, after its sinks
    cached: array[int] = field(default_factory=lambda: array("i"))
    settled: int = 0  # of the cached tokens, those that are known to be no draft tokens

    def seen(self, history: History, start: int) -> array[int]:
        """The tokens that belong in it, from its position `start` on."""
        tokens = history.tokens
        return tokens[start:_SINKS] + tokens[max(start, _SINKS) + self.skipped :]

    def matching(self, history: History, start: int) -> int:
        """Up to where it holds the history's tokens, if it does to `start`. One is left to read."""
        pairs = zip(self.seen(history, start)[:-1], self.cached[start:], strict=False)
        return start + sum(takewhile(bool, starmap(eq, pairs)))

    def shared(self, history: History) -> int:
        """What a new sequence may keep: whole blocks, so that timing gives no single token away."""
        return self.matching(history, 0) // BLOCK_TOKENS * BLOCK_TOKENS


class DraftModel:
    """`forget` may be called from another thread, for a sequence that no step holds."""

    def __init__(
        self, predictor: Predictor, cache: DraftCache, vocab_size: int, share_prefixes: bool
    ) -> None:
        self._predictor, self._length, self._vocab_size = predictor, cache.tokens, vocab_size
        self._share_prefixes = share_prefixes
        starts = range(0, cache.blocks, cache.window_blocks)
        # Those that were used longest ago come first.
        self._free = [_Window(array("i", range(at, at + cache.window_blocks))) for at in starts]
        self._windows: dict[int, _Window] = {}

    def open(self, history: History) -> int | None:
        """Before a round of guesses: the tokens that it has yet to read, or None if it is full."""
        sequence, length = history.start.sequence, len(history.tokens)
        window = self._windows.get(sequence) or self._take_window(history)
        if window is None:
            return None
        self._windows[sequence] = window
        if not self._has_room(window, history):
            window.skipped, window.settled = self._skipped_at_first(history), 0
        window.settled = window.matching(history, window.settled)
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
            if not self._share_prefixes:
                del window.cached[:]
            self._free.append(window)

    def _take_window(self, history: History) -> _Window | None:
        """A free one that is mostly about this history, or else the one used longest ago."""
        if not self._free:
            return None
        skipped = self._skipped_at_first(history)
        for window in reversed(self._free[:]):
            suits = window.skipped <= skipped and self._has_room(window, history)
            if suits and 2 * window.shared(history) > len(window.cached):
                break
        else:
            window = self._free[0]
            window.skipped = skipped
        self._free.remove(window)
        window.settled = window.shared(history)
        del window.cached[window.settled :]
        return window

    def _has_room(self, window: _Window, history: History) -> bool:
        return len(history.tokens) - window.skipped + FREE_ROWS <= self._length

    def _skipped_at_first(self, history: History) -> int:
        return max(0, len(history.tokens) - self._length // 2)

    def _row(self, history: History, most: int, samples: int) -> Row:
        sequence = history.start.sequence
        window = self._windows[sequence]
        start = len(window.cached)
        tokens = window.seen(history, start)[:most]
        window.cached += tokens
        # One model's table may have more padding than the other's.
        known = array("i", [token if token < self._vocab_size else 0 for token in tokens])
        return Row(sequence, start, known, window.blocks[: blocks_for(len(window.cached))], samples)
