"""What the last stage remembers of a sequence, and the changes to the scores that follow."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from hashlib import blake2b

from ftcluster.steps import NOT_FINITE, Row, SampledToken, SequenceStart
from ftworker.grammars import DeadEnd, Grammars, Matcher, allows
from ftworker.penalties import Edits, Penalties


class History:
    """`tokens` are those accepted, and while a step is at work, any draft tokens after them."""

    def __init__(self, start: SequenceStart, grammars: Grammars | None = None) -> None:
        self.start = start
        self.tokens = array("i", start.history)
        self.drafts = array("i")  # proposed to follow the accepted tokens
        self.ended = False  # by an end id or an error, so the coordinator is sure to stop it
        self._penalties = Penalties(start.sampling, start.prompt_length)
        self._matcher = None
        # The position from which there are no masks, and why.
        self._dead_end: tuple[int, str] | None = None
        if start.grammar:
            assert grammars is not None, "a grammar needs the vocabulary"
            self._matcher = Matcher(grammars, start.grammar, start.end_ids)

    def extend(self, row: Row) -> None:
        if row.end > self.start.prompt_length:
            self.rewind(row.start)
            self.tokens += row.tokens

    def rewind(self, length: int) -> None:
        self._penalties.rewind(self.tokens, length)
        del self.tokens[length:]
        self.drafts = array("i")
        if self._matcher:
            self._matcher.rewind(max(0, length - self.start.prompt_length))
            self._dead_end = None

    def accept(self, row: Row, sampled: Sequence[SampledToken]) -> tuple[int, str]:
        """How many of a row's samples count, and why they are of no use, if so.

        A sample counts if each draft token before it is the very token that was sampled there.
        """
        first = row.end - row.samples + 1
        for position, sample in enumerate(sampled, first):
            if cause := self._failure(position, sample):
                if position > max(first, len(self.start.history)):
                    # The tokens before it may end the output. If not, the next row fails alike.
                    self.rewind(position)
                    return position - first, ""
                self.ended = True
                return position - first + 1, cause
            if position >= len(self.start.history):
                self.ended = self.is_end(position, sample.token)
                if self.ended or position == row.end or sample.token != self.tokens[position]:
                    self.rewind(position)
                    self.tokens.append(sample.token)
                    return position - first + 1, ""
        return len(sampled), ""

    def is_end(self, position: int, token: int) -> bool:
        return token in self.start.end_ids and self._may_end(position)

    def given(self, position: int) -> int | None:
        """The token at a position inside the prompt, which is scored instead of drawn."""
        return self.tokens[position] if position < self.start.prompt_length else None

    def key(self, position: int) -> bytes:
        """Eight random bytes that depend on nothing a replay or another batch could change."""
        identity = array("Q", [self.start.sampling.seed, self.start.output_index, position])
        return blake2b(identity, digest_size=8).digest()

    def edits(self, position: int) -> Edits | None:
        """Penalties, biases and bans on the token at `position`, given the tokens before it."""
        banned = self._bad_endings(position)
        if not (self._may_end(position) or self._matcher):
            banned += self.start.end_ids
        return self._penalties.edits(self.tokens, position, banned)

    def mask(self, position: int) -> bytearray | None:
        """The tokens that the grammar allows at `position`. Ask for a row's positions in order."""
        if self._matcher is None or self._dead_end or position < self.start.prompt_length:
            return None
        output = self.tokens[self.start.prompt_length : position]
        try:
            mask = self._matcher.mask(output, self._bad_endings(position), self._may_end(position))
        except DeadEnd as error:
            self._dead_end = position, str(error)
            return None
        if position < len(self.tokens) and not allows(mask, self.tokens[position]):
            self._dead_end = position + 1, "a draft token that is not allowed was accepted"
        return mask

    def _failure(self, position: int, sample: SampledToken) -> str:
        if not math.isfinite(sample.logprob):
            return NOT_FINITE
        if self._dead_end and self._dead_end[0] == position:
            return self._dead_end[1]
        return ""

    def _may_end(self, position: int) -> bool:
        return position - self.start.prompt_length >= self.start.min_new_tokens

    def _bad_endings(self, position: int) -> list[int]:
        """The tokens that would complete a bad word."""
        previous = self.tokens[position - 1]
        return [
            word[-1]
            for word in self.start.sampling.bad_words
            if len(word) == 1
            or (
                word[-2] == previous
                and tuple(self.tokens[max(0, position + 1 - len(word)) : position]) == word[:-1]
            )
        ]
