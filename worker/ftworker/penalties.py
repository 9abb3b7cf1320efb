"""A sequence's penalties and biases, kept up as its tokens come and go."""

from __future__ import annotations

from array import array
from collections import Counter
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcluster.sampling import Sampling


class Edits(NamedTuple):
    """For distinct ids: score = (score / penalty if score > 0 else score * penalty) + offset."""

    ids: NDArray[np.int32]
    penalties: NDArray[np.float32]
    offsets: NDArray[np.float32]


class Penalties:
    """The repetition penalty counts the prompt too. The other two count only the output."""

    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._sampling, self._prompt_length = sampling, prompt_length
        self._biases = dict(sampling.logit_bias)
        self._repeats = sampling.repetition_penalty != 1
        self._counts = self._repeats or sampling.presence_penalty or sampling.frequency_penalty
        self._counted = 0  # positions
        self._in_prompt: Counter[int] = Counter()
        self._in_output: Counter[int] = Counter()
        # An id that has once had an edit keeps its place, with an edit that may do nothing.
        self._places: dict[int, int] = {}
        self._ids, self._penalties, self._offsets = array("i"), array("f"), array("f")
        for token in self._biases:
            self._refresh(token)

    def edits(self, tokens: array[int], position: int, banned: list[int]) -> Edits | None:
        """Those for the token at `position`."""
        if not (self._counts or self._biases or banned):
            return None
        self._move(tokens, position)
        places = [self._place(token) for token in banned]
        edits = Edits(np.array(self._ids), np.array(self._penalties), np.array(self._offsets))
        edits.offsets[places] = -np.inf
        return edits

    def rewind(self, tokens: array[int], position: int) -> None:
        """Call this before the tokens from `position` on are replaced."""
        if position < self._counted:
            self._move(tokens, position)

    def _move(self, tokens: array[int], position: int) -> None:
        if not self._counts:
            return
        sign = 1 if position > self._counted else -1
        first, last = sorted((self._counted, position))
        border = min(max(first, self._prompt_length), last)
        if self._repeats and first < border:
            times = Counter(tokens[first:border])
            self._count(self._in_prompt, self._take_new(times), sign)
        self._count(self._in_output, Counter(tokens[border:last]), sign)
        self._counted = position

    def _take_new(self, times: dict[int, int]) -> dict[int, int]:
        """Count a prompt's ids that have no place yet, all at once. Return the others."""
        others = {token: times.pop(token) for token in times.keys() & self._places.keys()}
        dict.update(self._in_prompt, times)
        self._places.update(zip(times, count(len(self._ids))))
        self._ids.extend(times)
        self._penalties += array("f", [self._sampling.repetition_penalty]) * len(times)
        self._offsets += array("f", [0]) * len(times)
        return others

    def _count(self, counts: Counter[int], added: dict[int, int], sign: int) -> None:
        for token, times in added.items():
            counts[token] += sign * times
            self._refresh(token)

    def _refresh(self, token: int) -> None:
        sampling, place, times = self._sampling, self._place(token), self._in_output[token]
        seen = times or self._in_prompt[token]
        self._penalties[place] = sampling.repetition_penalty if seen else 1
        presence = sampling.presence_penalty if times else 0
        self._offsets[place] = -sampling.frequency_penalty * times - presence
        self._offsets[place] += self._biases.get(token, 0)

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self._ids)
            self._ids.append(token)
            self._penalties.append(1)
            self._offsets.append(0)
        return self._places[token]
