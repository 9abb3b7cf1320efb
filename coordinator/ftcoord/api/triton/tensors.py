"""Tensors between Triton's wire forms and numpy.

Raw data is row-major and little-endian, with no padding. An element of a BYTES tensor is its
length in four bytes, then itself. Here such a tensor is an object array of `str`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcoord.api import limits
from ftcoord.api.statuses import TooLarge
from ftcoord.errors import InvalidArgument

Array = NDArray[Any]
Tensors = dict[str, Array]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    "BYTES": np.dtype(object),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}

# For each kind of dtype, the Python types that may stand for an element.
_ELEMENTS: dict[str, set[type]] = {
    "b": {bool},
    "u": {int},
    "i": {int},
    "f": {int, float},
    "O": {str, bytes},
}
_MAX_AXES = 4
_MAX_STRINGS = 16 * limits.MAX_PROMPTS
_MAX_OUTPUT_ELEMENTS = 1 << 24


class WireTensor(NamedTuple):
    """A tensor as a client sent it, not checked yet."""

    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | Sequence[Any]  # raw, or its elements in row-major order

    def decode(self) -> Array:
        dtype, shape = DTYPES.get(self.datatype), list(self.shape)
        if dtype is None:
            raise self._invalid(f"its datatype must be one of {', '.join(DTYPES)}")
        if len(shape) > _MAX_AXES or not all(0 <= size < 1 << 24 for size in shape):
            raise self._invalid("its shape is out of range")
        count = math.prod(shape)
        if dtype.hasobject and count > _MAX_STRINGS:
            raise self._invalid(f"it may hold at most {_MAX_STRINGS} strings")
        if not isinstance(self.data, bytes):
            flat = self._from_elements(self.data, dtype)
        elif dtype.hasobject:
            flat = self._from_elements(self._split(self.data, count), dtype)
        elif len(self.data) == count * dtype.itemsize:
            flat = np.frombuffer(self.data, dtype)
        else:
            raise self._invalid(
                f"{self.datatype} of shape {shape} takes {count * dtype.itemsize} bytes, "
                f"but {len(self.data)} were sent"
            )
        if flat.size != count:
            raise self._invalid(f"shape {shape} has {count} elements, but {flat.size} were sent")
        try:
            return flat.reshape(shape)
        except ValueError:  # empty, but its other axes overflow
            raise self._invalid("its shape is out of range") from None

    def _from_elements(self, elements: Sequence[Any], dtype: np.dtype[Any]) -> Array:
        if not set(map(type, elements)) <= _ELEMENTS[dtype.kind]:
            raise self._invalid(f"an element is not of type {self.datatype}")
        try:
            if dtype.hasobject:  # JSON can spell half a surrogate pair, which encode() refuses
                elements = [(e.encode() if isinstance(e, str) else e).decode() for e in elements]
            with np.errstate(over="raise"):
                return np.array(list(elements), dtype)
        except UnicodeError:
            raise self._invalid("its text is not UTF-8") from None
        except ArithmeticError:
            raise self._invalid(f"an element is out of range for {self.datatype}") from None

    def _split(self, raw: bytes, count: int) -> list[bytes]:
        elements, end = [], 0
        for _ in range(count):
            start = end + 4
            end = start + int.from_bytes(raw[start - 4 : start], "little")
            elements.append(raw[start:end])
        if end != len(raw):
            raise self._invalid(f"its {len(raw)} bytes are not {count} length-prefixed strings")
        return elements

    def _invalid(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"input {self.name!r}: {problem}")


def allocate(shape: tuple[int, ...], datatype: str) -> Array:
    """An output of zeros. With every row padded to the longest, it can dwarf its request."""
    if math.prod(shape) > _MAX_OUTPUT_ELEMENTS:
        raise TooLarge(
            f"an output of shape {list(shape)} would have more than {_MAX_OUTPUT_ELEMENTS} "
            "elements: send fewer rows at once"
        )
    return np.zeros(shape, DTYPES[datatype])


def describe(name: str, array: Array) -> dict[str, Any]:
    return {"name": name, "datatype": DATATYPES[array.dtype], "shape": list(array.shape)}


def to_raw(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    return b"".join(len(e).to_bytes(4, "little") + e for e in map(str.encode, array.flat))
