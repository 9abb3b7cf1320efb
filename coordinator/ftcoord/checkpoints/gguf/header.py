"""The header of a GGUF file: its keys, and where its tensors lie.

    "GGUF", version, tensor count, key count, keys, tensor records, padding, data

Every count is checked against the file's size and a limit before anything is made of it.
"""

import math
import struct
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from ftcluster.errors import UserError
from ftcluster.formats import Shape
from ftcluster.formats.gguf import BLOCK_TYPES
from ftcluster.records import DTYPE_BYTES, Dtype

# The largest vocabularies make a header of 16 MB, with 1.3 million values.
MAX_HEADER_BYTES = 64 << 20
_MAX_VALUES = 1 << 22
_MAX_ENTRIES = 1 << 16  # keys, and tensors
_MAX_AXES = 4

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # as `struct` names them

FLOAT_TYPES: dict[str, Dtype] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_TYPES = {0: "F32", 1: "F16", 30: "BF16"} | {each.id: name for name, each in BLOCK_TYPES.items()}
# These are known only so that a refusal can name them.
_OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}


class TensorInfo(NamedTuple):
    type: str  # a key of FLOAT_TYPES or of BLOCK_TYPES
    shape: Shape  # in torch's order
    offset: int  # in the file

    @property
    def row_bytes(self) -> int:
        if self.type in FLOAT_TYPES:
            return self.shape[-1] * DTYPE_BYTES[FLOAT_TYPES[self.type]]
        layout = BLOCK_TYPES[self.type]
        return self.shape[-1] // layout.scheme.block * layout.block_bytes


@dataclass(frozen=True)
class Header:
    keys: dict[str, Any]
    tensors: dict[str, TensorInfo]
    file_size: int


def read_header(stream: IO[bytes], file_size: int, name: str) -> Header:
    """Reads the stream from its start, and no further than the header. Fails with UserError."""
    return _Parser(stream, file_size, name).header()


class _Parser:
    def __init__(self, stream: IO[bytes], file_size: int, name: str) -> None:
        self._stream, self._file_size, self._name = stream, file_size, name
        self._position = self._values = 0

    def header(self) -> Header:
        self._check_start()
        tensor_count, key_count = self._count(_MAX_ENTRIES), self._count(_MAX_ENTRIES)
        keys = dict(self._key() for _ in range(key_count))
        tensors = dict(self._tensor() for _ in range(tensor_count))
        if len(keys) < key_count or len(tensors) < tensor_count:
            raise self._damaged("a name is repeated")

        alignment = keys.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("its alignment is no power of two")
        data = self._position + -self._position % alignment
        placed = {name: self._placed(name, tensor, data) for name, tensor in tensors.items()}
        return Header(keys, placed, self._file_size)

    def _check_start(self) -> None:
        magic = self._read(4)
        if magic == b"vers":  # version https://git-lfs...
            raise UserError(
                f"{self._name} is a Git LFS pointer, not the weights; run `git lfs pull` there"
            )
        if magic != b"GGUF":
            raise UserError(f"{self._name} is not a GGUF file; name one, or a checkpoint's folder")
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise UserError(f"{self._name} is big-endian; use a little-endian GGUF file")
        if version not in (2, 3):
            raise UserError(f"{self._name} is GGUF version {version}; only 2 and 3 are supported")

    def _key(self) -> tuple[str, Any]:
        name, kind = self._string(), self._number("I")
        if kind != _ARRAY:
            return name, self._list(kind, 1)[0]
        return name, self._list(self._number("I"), self._count(_MAX_VALUES - self._values))

    def _list(self, kind: int, count: int) -> list[Any]:
        self._values += count
        if kind == _STRING:
            self._expect(8 * count)
            return [self._string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self._damaged(f"a key has the unknown type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack(self._read(layout.size)))

    def _tensor(self) -> tuple[str, TensorInfo]:
        name, axes = self._string(), self._number("I")
        if not 1 <= axes <= _MAX_AXES:
            raise self._damaged(f"{name[:80]!r} has {axes} axes")
        shape = tuple(reversed([self._number("Q") for _ in range(axes)]))
        kind, offset = self._number("I"), self._number("Q")
        if kind not in _TYPES:
            raise UserError(
                f"{self._name} stores {name[:80]!r} as {_OTHER_TYPES.get(kind, f'type {kind}')}, "
                f"which is not supported; choose a file that has only {', '.join(_TYPES.values())}"
            )
        return name, TensorInfo(_TYPES[kind], shape, offset)

    def _placed(self, name: str, tensor: TensorInfo, data: int) -> TensorInfo:
        block = BLOCK_TYPES[tensor.type].scheme.block if tensor.type in BLOCK_TYPES else 1
        if 0 in tensor.shape or tensor.shape[-1] % block:
            raise self._damaged(f"{name[:80]!r} is {tensor.type} of shape {list(tensor.shape)}")
        if data + tensor.offset + math.prod(tensor.shape[:-1]) * tensor.row_bytes > self._file_size:
            raise self._damaged(f"{name[:80]!r} lies past its end")
        return tensor._replace(offset=data + tensor.offset)

    def _count(self, limit: int) -> int:
        if (count := int(self._number("Q"))) > limit:
            raise self._damaged(f"its header claims a list of {count}")
        return count

    def _string(self) -> str:
        return self._read(int.from_bytes(self._read(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._read(struct.calcsize(code)))[0]

    def _read(self, size: int) -> bytes:
        self._expect(size)
        self._position += size
        if len(data := self._stream.read(size)) < size:
            raise self._damaged("it ends inside its header")
        return data

    def _expect(self, size: int) -> None:
        if self._position + size > self._file_size:
            raise self._damaged("it ends inside its header")
        if self._position + size > MAX_HEADER_BYTES:
            raise self._damaged(f"its header is longer than {MAX_HEADER_BYTES >> 20} MiB")

    def _damaged(self, cause: str) -> UserError:
        return UserError(
            f"{self._name} is truncated or damaged ({cause}); delete it and fetch it again"
        )
