"""The one form of all quantised weights:

    w = scale * factor * T[code] - minimum * offset

Along a row, a scale and a minimum serve a block of inputs. A factor and an offset are small
integers that serve a group within it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ftcluster.records import DTYPE_BYTES, Dtype, Frozen

# A group and a block are powers of two between these.
SHORTEST_GROUP, LONGEST_BLOCK = 16, 256


class Scheme(Frozen):
    bits: int  # of a code: 2 to 6, or 8
    # T[code] is code - zero, unless there is a table of 16, or the code is an E4M3 float.
    zero: int = 0
    table: tuple[int, ...] = ()
    is_float: bool = False

    group: int
    block: int
    # Which holds the scales and the minimums exactly. An exponent is a byte e, for 2 ** (e - 128).
    scale_dtype: Dtype | Literal["exponent"] = "float16"
    # Which other planes there are. Without factors, or with minimums alone, the missing ones are 1.
    # Offsets alone are zero points: the scale is their minimum. With neither, none is taken.
    factors: bool = False
    minimums: bool = False
    offsets: bool = False
    nibbles: bool = False  # there is no plane of factors: they are the offsets' low four bits

    def held_bytes(self, rows: int, columns: int) -> int:
        """As both back ends lay it out, but for the padding of the rows."""
        scale_bytes = 1 if self.scale_dtype == "exponent" else DTYPE_BYTES[self.scale_dtype]
        per_block = scale_bytes * (1 + self.minimums)
        per_group = self.factors + self.offsets - self.nibbles
        header = LONGEST_BLOCK // self.block * per_block + LONGEST_BLOCK // self.group * per_group
        codes = math.ceil(columns / 32) * 32 * self.bits // 8
        return rows * (math.ceil(columns / LONGEST_BLOCK) * header + codes)


_PLANES = ("codes", "scales", "minimums", "factors", "offsets")


@dataclass(frozen=True)
class Quantised:
    """Rows of a matrix on the host. The last block and the last group of a row may be short."""

    scheme: Scheme
    inputs: int
    codes: NDArray[np.uint8]  # [rows, columns]
    scales: NDArray[np.float32]  # [rows, blocks]
    minimums: NDArray[np.float32] | None = None
    factors: NDArray[np.int8] | None = None  # [rows, groups]
    offsets: NDArray[np.uint8] | None = None
    # The input that each column multiplies, or -1 for none. Without it, the columns are the inputs.
    order: NDArray[np.int32] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    def stacks_with(self, other: Quantised) -> bool:
        if self.order is None or other.order is None:
            return self.order is other.order and self.scheme == other.scheme
        return np.array_equal(self.order, other.order) and self.scheme == other.scheme

    @classmethod
    def stack(cls, parts: Sequence[Quantised]) -> Quantised:
        planes: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in parts[0]._planes()
        }
        return replace(parts[0], **planes)

    def take_rows(self, rows: NDArray[np.int64]) -> Quantised:
        planes: dict[str, Any] = {name: getattr(self, name)[rows] for name in self._planes()}
        return replace(self, **planes)

    def _planes(self) -> list[str]:
        return [name for name in _PLANES if getattr(self, name) is not None]


def block_for(inputs_per_scale: int) -> int:
    """The block by which a scale must be repeated, given a multiple of 16, or 0 for a whole row."""
    return math.gcd(inputs_per_scale, LONGEST_BLOCK)


def split_bits(packed: NDArray[np.uint8], bits: int, run: int) -> NDArray[np.uint8]:
    """The values of `bits` bits that each row of bytes holds, a byte each.

    A run of bytes has its first values in the lowest bits of each, the next ones above those, and
    so on. A run of 1 is thus the plain little-endian order.
    """
    if (bits, run) == (1, 1):
        return np.unpackbits(packed, axis=1, bitorder="little")
    packed, mask = np.ascontiguousarray(packed), (1 << bits) - 1
    whole_run = np.dtype((np.void, run))  # numpy moves these far faster than short rows of bytes
    layers = [(packed >> shift & mask).view(whole_run) for shift in range(0, 8, bits)]
    return np.stack(layers, axis=-1).view(np.uint8).reshape(len(packed), -1)
