"""Draft tokens by prompt lookup: what followed these tokens before may follow them again."""

from __future__ import annotations

from array import array

_MATCH = 3  # tokens that must recur
_LOOK_BACK = 1 << 15  # bounds the cost of a search
_FIRST_LENGTH, _LONGEST, _LONGEST_PAUSE = 3, 15, 64


class PromptLookup:
    """Drafts further while its tokens are accepted, and rests for longer after each miss."""

    def __init__(self) -> None:
        self._length = _FIRST_LENGTH
        self._pause = self._resting = 0

    def propose(self, tokens: array[int], room: int) -> array[int]:
        if self._resting:
            self._resting -= 1
            return tokens[:0]
        recent = tokens[-_LOOK_BACK:]
        raw, size = recent.tobytes(), recent.itemsize
        at = raw.rfind(raw[-_MATCH * size :], 0, len(raw) - size)
        if at < 0 or at % size:
            return tokens[:0]
        length = min(self._length, room)
        following = recent[at // size + _MATCH :][:length]
        return (following * length)[:length]  # a match near the end is a cycle

    def learn(self, drafted: int, accepted: int) -> None:
        if accepted == drafted:
            self._length = min(2 * self._length + 1, _LONGEST)
        else:
            self._length = max(accepted, _FIRST_LENGTH)
        self._pause = 0 if accepted else min(2 * self._pause + 1, _LONGEST_PAUSE)
        self._resting = self._pause
