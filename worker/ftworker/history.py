"""What the last stage remembers of a sequence, and the changes to the scores that follow."""

from array import array
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcluster.steps import Row, SequenceStart


class Edits(NamedTuple):
    """For distinct ids: score = (score / penalty if score > 0 else score * penalty) + offset."""

    ids: NDArray[np.int32]
    penalties: NDArray[np.float32]
    offsets: NDArray[np.float32]


class History:
    def __init__(self, start: SequenceStart) -> None:
        self.start = start
        self.tokens = array("i", start.history)

    def extend(self, row: Row) -> None:
        """Take in a row's tokens. They overwrite any draft tokens that the coordinator rejected."""
        if row.end > self.start.prompt_length:
            self.tokens[row.start :] = row.tokens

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
        previous = self.tokens[position - 1]
        banned = [
            word[-1]
            for word in sampling.bad_words
            if len(word) == 1
            or (
                word[-2] == previous
                and tuple(self.tokens[max(0, position + 1 - len(word)) : position]) == word[:-1]
            )
        ]
        if position - start.prompt_length < start.min_new_tokens:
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
