"""FasterTransformer's lists of bad words and stop words.

As ids, a row's list is two lines of one length. The first holds the words end to end, padded
with 0, and the second where each word ends, padded with -1. So the words (11, 12) and (13) are

    11 12 13
     2  3 -1

As text, a row's list is one line of CSV.
"""

import csv
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from ftcoord.api.triton.tensors import Array, allocate
from ftcoord.errors import InvalidArgument

Words = Sequence[Sequence[int]]


def unpack(name: str, lines: Array) -> Words:
    ids, ends = lines[0], lines[1][lines[1] >= 0].astype(np.int64)
    if np.any(np.diff(ends, prepend=0, append=len(ids)) < 0):
        raise InvalidArgument(f"{name}: its offsets must rise, and be at most {len(ids)}")
    bounds = np.union1d(ends, [0])  # a repeated offset is an empty word
    return [ids[start:end].tolist() for start, end in pairwise(bounds)]


def pack(rows: Sequence[Words]) -> Array:
    width = max(1, *(sum(map(len, words)) for words in rows))
    packed = allocate((len(rows), 2, width), "INT32")
    packed[:, 1] = -1
    for lines, words in zip(packed, rows, strict=True):
        ids = list(chain.from_iterable(words))
        lines[0, : len(ids)] = ids
        lines[1, : len(words)] = list(accumulate(map(len, words)))
    return packed


def split(name: str, line: str) -> list[str]:
    """Spaces count: "a, b" is the words "a" and " b"."""
    try:
        return [word for word in next(csv.reader([line])) if word]
    except csv.Error:
        raise InvalidArgument(
            f"{name} must be one line of CSV: put double quotes around a word with a line break"
        ) from None
