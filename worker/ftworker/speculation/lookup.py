"""Prompt lookup: what followed these tokens before may follow them again."""

from __future__ import annotations

from array import array

SHORTEST_MATCH, LONGEST_MATCH = 3, 16
_LOOK_BACK = 1 << 15  # bounds the cost of a search


def look_up(tokens: array[int], most: int) -> tuple[array[int], int]:
    """What followed the longest earlier match of the last tokens, and that match's length."""
    recent = tokens[-_LOOK_BACK:]
    raw, size = recent.tobytes(), recent.itemsize
    matched, end = 0, len(recent) - 1
    for length in range(SHORTEST_MATCH, min(LONGEST_MATCH, end) + 1):
        at = raw.rfind(raw[-length * size :], 0, end * size)
        if at < 0 or at % size:
            break
        matched, end = length, at // size + length
    if not matched:
        return tokens[:0], 0
    following = recent[end : end + most]
    return (following * most)[:most], matched  # a match near the end is a cycle
