"""The block types of GGUF files. A row of a matrix is a list of blocks, each of a few fields."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcluster.formats.base import Arrays, BaseFormat, Plane, Shape
from ftcluster.formats.mxfp4 import MXFP4, powers_of_two
from ftcluster.formats.quantised import Quantised, Scheme, split_bits

Bytes = NDArray[np.uint8]  # with a row for each block
Planes = dict[str, NDArray[Any]]

# Decoded at a time, so that the steps in between stay in the CPU's cache.
_CHUNK_WEIGHTS = 1 << 20

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    id: int
    scheme: Scheme
    fields: tuple[int, ...]  # their sizes in bytes
    decode: Callable[..., Planes]  # takes the fields

    @property
    def block_bytes(self) -> int:
        return sum(self.fields)


def _half(field: Bytes) -> NDArray[np.float32]:
    return field.view("<f2").astype(np.float32)


def _signed(values: Bytes, zero: int) -> NDArray[np.int8]:
    return values.view(np.int8) - np.int8(zero)


def _q4_0(scale: Bytes, codes: Bytes) -> Planes:
    return {"scales": _half(scale), "codes": split_bits(codes, 4, 16)}


def _q4_1(scale: Bytes, lowest: Bytes, codes: Bytes) -> Planes:
    return _q4_0(scale, codes) | {"minimums": -_half(lowest)}


def _q5_0(scale: Bytes, high: Bytes, low: Bytes) -> Planes:
    return {"scales": _half(scale), "codes": split_bits(low, 4, 16) | split_bits(high, 1, 1) * 16}


def _q5_1(scale: Bytes, lowest: Bytes, high: Bytes, low: Bytes) -> Planes:
    return _q5_0(scale, high, low) | {"minimums": -_half(lowest)}


def _q8_0(scale: Bytes, codes: Bytes) -> Planes:
    return {"scales": _half(scale), "codes": codes ^ 128}


def _q2_k(nibbles: Bytes, codes: Bytes, scale: Bytes, minimum: Bytes) -> Planes:
    return {
        "codes": split_bits(codes, 2, 32),
        "scales": _half(scale),
        "minimums": _half(minimum),
        "offsets": nibbles,
    }


def _q3_k(high: Bytes, low: Bytes, factors_low: Bytes, factors_high: Bytes, scale: Bytes) -> Planes:
    factors = split_bits(factors_low, 4, 8) | split_bits(factors_high, 2, 4) * 16
    return {
        "codes": split_bits(low, 2, 32) | split_bits(high, 1, 32) * 4,
        "scales": _half(scale),
        "factors": _signed(factors, 32),
    }


def _q4_k(scale: Bytes, minimum: Bytes, sixes: Bytes, codes: Bytes) -> Planes:
    """Of the eight factors and offsets, the last four have their top bits above the first four."""
    factors, offsets, later = np.ascontiguousarray(sixes.view(np.uint32).T)[:, :, None].view(
        np.uint8
    )
    return {
        "codes": split_bits(codes, 4, 32),
        "scales": _half(scale),
        "minimums": _half(minimum),
        "factors": np.hstack([factors & 63, later & 15 | (factors >> 6) * 16]).view(np.int8),
        "offsets": np.hstack([offsets & 63, later >> 4 | (offsets >> 6) * 16]),
    }


def _q5_k(scale: Bytes, minimum: Bytes, sixes: Bytes, high: Bytes, low: Bytes) -> Planes:
    planes = _q4_k(scale, minimum, sixes, low)
    planes["codes"] |= split_bits(high, 1, 32) * 16
    return planes


def _q6_k(low: Bytes, high: Bytes, factors: Bytes, scale: Bytes) -> Planes:
    return {
        "codes": split_bits(low, 4, 64) | split_bits(high, 2, 32) * 16,
        "scales": _half(scale),
        "factors": factors.view(np.int8),
    }


def _iq4_xs(scale: Bytes, factors_high: Bytes, factors_low: Bytes, codes: Bytes) -> Planes:
    factors = split_bits(factors_low, 4, 1) | split_bits(factors_high, 2, 1) * 16
    return _q4_0(scale, codes) | {"factors": _signed(factors, 32)}


def _mxfp4(exponent: Bytes, codes: Bytes) -> Planes:
    return {"scales": powers_of_two(exponent), "codes": split_bits(codes, 4, 16)}


def _short(bits: int, **fields: Any) -> Scheme:
    return Scheme(bits=bits, group=32, block=32, **fields)


def _long(bits: int, group: int, **fields: Any) -> Scheme:
    return Scheme(bits=bits, group=group, block=256, factors=True, **fields)


_SUBTRACTING = {"minimums": True, "offsets": True}
BLOCK_TYPES = {
    "Q4_0": BlockType(2, _short(4, zero=8), (2, 16), _q4_0),
    "Q4_1": BlockType(3, _short(4, minimums=True), (2, 2, 16), _q4_1),
    "Q5_0": BlockType(6, _short(5, zero=16), (2, 4, 16), _q5_0),
    "Q5_1": BlockType(7, _short(5, minimums=True), (2, 2, 4, 16), _q5_1),
    "Q8_0": BlockType(8, _short(8, zero=128), (2, 32), _q8_0),
    "Q2_K": BlockType(10, _long(2, 16, nibbles=True, **_SUBTRACTING), (16, 64, 2, 2), _q2_k),
    "Q3_K": BlockType(11, _long(3, 16, zero=4), (32, 64, 8, 4, 2), _q3_k),
    "Q4_K": BlockType(12, _long(4, 32, **_SUBTRACTING), (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockType(13, _long(5, 32, **_SUBTRACTING), (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": BlockType(14, _long(6, 16, zero=32), (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType(20, _short(4, table=_NON_LINEAR), (2, 16), _q4_0),
    "IQ4_XS": BlockType(23, _long(4, 32, table=_NON_LINEAR), (2, 2, 4, 128), _iq4_xs),
    "MXFP4": BlockType(39, MXFP4, (1, 16), _mxfp4),
}


class GgufBlocks(BaseFormat):
    """Its one plane is the file's bytes, a row of them for each row of the matrix."""

    kind: Literal["gguf"] = "gguf"
    type: str  # a key of BLOCK_TYPES

    @property
    def name(self) -> str:
        return self.type

    def planes(self, shape: Shape) -> dict[str, Plane]:
        (rows, inputs), layout = shape, BLOCK_TYPES[self.type]
        block = layout.scheme.block
        return {"weight": Plane((rows, inputs // block * layout.block_bytes), steps=(1, block))}

    def held_bytes(self, shape: Shape, share: Shape) -> int:
        return BLOCK_TYPES[self.type].scheme.held_bytes(*share)

    def decode(self, planes: Arrays, share: Shape) -> Quantised:
        (rows, inputs), layout = share, BLOCK_TYPES[self.type]
        blocks = planes["weight"].reshape(-1, layout.block_bytes)
        step, ends = _CHUNK_WEIGHTS // layout.scheme.block, np.cumsum(layout.fields[:-1])
        decoded: Planes = {}
        for start in range(0, len(blocks), step):
            chunk = slice(start, start + step)
            for name, values in layout.decode(*np.hsplit(blocks[chunk], ends)).items():
                if name not in decoded:
                    decoded[name] = np.empty((len(blocks), values.shape[1]), values.dtype)
                decoded[name][chunk] = values
        by_row = {name: values.reshape(rows, -1) for name, values in decoded.items()}
        return Quantised(layout.scheme, inputs, **by_row)
