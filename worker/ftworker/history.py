"""What the last stage remembers of a sequence, and the changes to the scores that follow."""

import math
from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcluster.steps import NOT_FINITE, Row, SampledToken, SequenceStart
from ftworker.grammars import DeadEnd, Grammars, Matcher, allows


class Edits(NamedTuple):
    """For distinct ids: score = (score / penalty if score > 0 else score * penalty) + offset."""

    ids: NDArray[np.int32]
    penalties: NDArray[np.float32]
    offsets: NDArray[np.float32]


class History:
    def __init__(self, start: SequenceStart, grammars: Grammars | None = None) -> None:
        self.start = start
        self.tokens = array("i", start.history)
        self._matcher = None
        # The position in the latest row from which there are no masks, and why.
        self._dead_end: tuple[int, str] | None = None
        if start.grammar:
            assert grammars is not None, "a grammar needs the vocabulary"
            self._matcher = Matcher(grammars, start.grammar, start.end_ids)

    def extend(self, row: Row) -> None:
        """Take in a row's tokens. They overwrite any draft tokens that the coordinator rejected."""
        if row.end > self.start.prompt_length:
            self.tokens[row.start :] = row.tokens
        if self._matcher:
            self._matcher.rewind(max(0, row.start - self.start.prompt_length))
            self._dead_end = None

    def given(self, position: int) -> int | None:
        """The token at a position inside the prompt, which is scored instead of drawn."""
        return self.tokens[position] if position < self.start.prompt_length else None

    def key(self, position: int) -> bytes:
        """Eight random bytes that depend on nothing a replay or another batch could change."""
        identity = array("Q", [self.start.sampling.seed, self.start.output_index, position])
        return blake2b(identity, digest_size=8).digest()

    def edits(self, position: int) -> Edits | None:
        """Penalties, biases and bans on the token at `position`, given the tokens before it."""
        start, sampling = self.start, self.start.sampling
        banned = self._bad_endings(position)
        if not (self._may_end(position) or self._matcher):
            banned += start.end_ids
        repeats = sampling.repetition_penalty != 1
        counts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        if not (banned or repeats or counts or sampling.logit_bias):
            return None

        seen = np.array(self.tokens[:position] if repeats or counts else (), np.int32)
        biased = np.array([token for token, _ in sampling.logit_bias], np.int32)
        ids = np.unique(np.concatenate([seen, biased, np.array(banned, np.int32)]))
        seen_at = ids.searchsorted(seen)
        penalties = np.ones(len(ids), np.float32)
        penalties[seen_at] = sampling.repetition_penalty
        times = np.bincount(seen_at[start.prompt_length :], minlength=len(ids))
        offsets = -sampling.frequency_penalty * times - sampling.presence_penalty * (times > 0)
        offsets = offsets.astype(np.float32)
        offsets[ids.searchsorted(biased)] += [bias for _, bias in sampling.logit_bias]
        offsets[ids.searchsorted(banned)] = -np.inf
        return Edits(ids, penalties, offsets)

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

    def failure(self, row: Row, sampled: Sequence[SampledToken]) -> str:
        """Why a row's samples are of no use, if so. What follows a rejected draft cannot count."""
        for position, sample in enumerate(sampled, row.end - row.samples + 1):
            if not math.isfinite(sample.logprob):
                return NOT_FINITE
            if self._dead_end and self._dead_end[0] == position:
                return self._dead_end[1]
            if self.start.prompt_length <= position < row.end:
                ends = sample.token in self.start.end_ids and self._may_end(position)
                if ends or sample.token != self.tokens[position]:
                    break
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
