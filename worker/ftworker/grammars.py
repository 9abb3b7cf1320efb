"""Which tokens a sequence's grammar allows next."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from llguidance import LLMatcher

from ftcluster.matching import Vocabulary, trouble

_REMEMBERED = 64
# A usual mask takes tens of microseconds. Those of an ambiguous grammar can grow to seconds within
# llguidance's own limits, and the whole step waits. So each mask earns time, and some can be saved.
MASK_S, _MOST_SAVED_S = 0.02, 0.25
# For the tokens that a sequence starts with. A resumed one's never had to pass a timed mask.
CATCH_UP_S = 2.0


class DeadEnd(Exception):
    """An output cannot go on. The text is for its client."""


class Grammars:
    """One model's compiled grammars, the latest of which are kept. Any thread may use it.

    `clock` gives the seconds of CPU time that the calling thread has taken.
    """

    def __init__(self, vocabulary: Vocabulary, clock: Callable[[], float]) -> None:
        self.vocabulary, self.clock = vocabulary, clock
        _ = vocabulary.tokenizer  # now, while it can hold up no stream
        self._lock = threading.Lock()
        self._compiled: OrderedDict[str, LLMatcher] = OrderedDict()

    def start(self, grammar: str) -> LLMatcher:
        """A matcher at the grammar's start. Other threads run while one is compiled.

        A grammar's matchers share one lexer, which fails for good if any takes it past a limit.
        """
        with self._lock:
            compiled = self._compiled.get(grammar)
        if compiled is None or not _works(compiled.deep_copy()):
            compiled = self.vocabulary.matcher(grammar)
            _works(compiled.deep_copy())  # the first mask is often the dearest
        with self._lock:
            self._compiled[grammar] = compiled
            self._compiled.move_to_end(grammar)
            if len(self._compiled) > _REMEMBERED:
                self._compiled.popitem(last=False)
        return compiled.deep_copy()


class Matcher:
    """Follows one output. A mask depends on nothing but the output's tokens and the arguments."""

    def __init__(self, grammars: Grammars, grammar: str, end_ids: Iterable[int]) -> None:
        self._grammars, self._grammar, self._vocabulary = grammars, grammar, grammars.vocabulary
        self._end_ids = self._vocabulary.end_ids.union(end_ids)
        self._matcher = grammars.start(grammar)
        self._consumed = 0
        self._saved_s = _MOST_SAVED_S

    def rewind(self, length: int) -> None:
        """Forget all but the output's first tokens, since the others were rejected drafts."""
        if length < self._consumed:
            self._matcher.rollback(self._consumed - length)
            self._consumed = length

    def mask(self, output: Sequence[int], banned: Iterable[int], may_end: bool) -> bytearray:
        """Bit i % 8 of byte i // 8 allows token i. Each token of `output` must have been allowed.

        An end id is allowed where the grammar is complete, and after that only end ids are. Where
        nothing else is left, the model's own pad an output that may not end yet.
        """
        try:
            mask = self._allowed(output)
        except DeadEnd:
            if not self._matcher.is_error():
                raise
            # A rejected draft, or another sequence, may be what went past a limit.
            self._matcher, self._consumed = self._grammars.start(self._grammar), 0
            mask = self._allowed(output)

        vocabulary, banned = self._vocabulary, set(banned)
        is_complete = allows(mask, vocabulary.complete)
        # A grammar may name a special token, but it takes an end id that is text for text.
        early_ends = self._end_ids if is_complete else self._end_ids - vocabulary.special
        for token in (vocabulary.complete, *early_ends, *banned):
            mask[token >> 3] &= ~(1 << (token & 7))
        if is_complete and (may_end or _is_empty(mask)):
            for token in (self._end_ids if may_end else vocabulary.end_ids) - banned:
                mask[token >> 3] |= 1 << (token & 7)
        if _is_empty(mask):
            if not self._end_ids and is_complete:
                raise DeadEnd("the constraint is met, but the model has no end id: give end_ids")
            raise DeadEnd("bad_words and end_ids leave no token that the constraint allows")
        return mask

    def _allowed(self, output: Sequence[int]) -> bytearray:
        matcher, complete = self._matcher, self._vocabulary.complete
        new = output[self._consumed :]
        deadline = self._grammars.clock() + CATCH_UP_S if len(new) > 1 else None
        for token in new:
            if deadline is not None and self._grammars.clock() > deadline:
                raise DeadEnd(
                    f"the constraint takes more than {CATCH_UP_S:g} s to follow the tokens so far: "
                    "make it simpler, or less ambiguous"
                )
            if token in self._end_ids and matcher.is_accepting():
                return bytearray(complete >> 3) + bytes([1 << (complete & 7)])
            matcher.consume_token(token)
            self._consumed += 1
        mask = self._timed_mask()
        if matcher.is_error():
            raise DeadEnd(f"the output cannot be held to its constraint: {trouble(matcher)}")
        return bytearray(mask)

    def _timed_mask(self) -> bytes:
        began = self._grammars.clock()
        mask = self._matcher.compute_bitmask()
        took = self._grammars.clock() - began
        self._saved_s = min(self._saved_s + MASK_S, _MOST_SAVED_S) - took
        if self._saved_s < 0:
            raise DeadEnd(
                f"the constraint takes more than {MASK_S * 1e3:.0f} ms a token to follow: "
                "make it simpler, or less ambiguous"
            )
        return mask


def allows(mask: bytearray, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def _works(matcher: LLMatcher) -> bool:
    matcher.compute_bitmask()
    return not matcher.is_error()


def _is_empty(mask: bytearray) -> bool:
    return mask == bytes(len(mask))
