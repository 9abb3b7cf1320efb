"""Reads the table of contents of a `torch.save` file, with no torch and no code from the file.

The unpickler knows only the few names that a dict of tensors needs, and each stands for a plain
record here. Any other name is refused before it is imported.

`torch.load(weights_only=True)` is as safe, but importing torch costs the coordinator 1.5 s of CPU
time and 180 MiB (torch 2.13, CPU build), where all its own imports take 1 s and 90 MiB.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from typing import IO, Any, BinaryIO, NamedTuple

from ftcluster.errors import UserError
from ftcluster.manifest import View

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ITEM_BYTES = {
    **dict.fromkeys(["Bool", "Byte", "Char"], 1),
    **dict.fromkeys(["Half", "BFloat16", "Short"], 2),
    **dict.fromkeys(["Float", "Int"], 4),
    **dict.fromkeys(["Double", "Long"], 8),
}


class _Storage(NamedTuple):
    kind: str
    key: str


class _Tensor(NamedTuple):
    storage: _Storage
    start: int  # in values, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], path: str) -> None:
        super().__init__(stream)
        self.path = path
        self.kinds: dict[str, str] = {}  # of every storage

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *fields: _Tensor(*fields[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name.removesuffix("Storage") in _ITEM_BYTES:
                return name.removesuffix("Storage")
        raise UserError(
            f"{self.path} holds a pickled {f'{module}.{name}'!r}, and only tensors are loaded; "
            "save the model's state_dict, or use safetensors"
        )

    def persistent_load(self, reference: tuple[Any, ...]) -> _Storage:
        _, kind, key, *_ = reference
        self.kinds[key] = kind
        return _Storage(kind, key)


def read_pickled(stream: BinaryIO) -> dict[str, tuple[str, View]]:
    """Each tensor's kind of storage, and its view, with strides that count values."""
    is_zip = stream.read(2) == b"PK"
    stream.seek(0)
    state, offsets = _read_zip(stream) if is_zip else _read_legacy(stream)
    tensors = {}
    for name, value in state.items():
        if isinstance(value, _Tensor):
            kind, key = value.storage
            offset = offsets[key] + value.start * _ITEM_BYTES[kind]
            tensors[name] = kind, View(0, offset, value.shape, value.strides)
    return tensors


def _read_zip(stream: BinaryIO) -> tuple[Any, dict[str, int]]:
    """Since torch 1.6: an uncompressed archive of ROOT/data.pkl and each ROOT/data/KEY."""
    with zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise UserError(f"{stream.name} is big-endian; save it again as safetensors")
        with archive.open(entries["data.pkl"]) as index:
            unpickler = _Unpickler(index, stream.name)
            state = unpickler.load()

    offsets = {}
    for key in unpickler.kinds:
        entry = entries[f"data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise UserError(f"{stream.name} has been compressed; save it again as safetensors")
        # An entry's own header has 30 fixed bytes, which end in the lengths of two more fields.
        stream.seek(entry.header_offset + 26)
        offsets[key] = entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
    return state, offsets


def _read_legacy(stream: BinaryIO) -> tuple[Any, dict[str, int]]:
    """Five pickles in a row, then each storage as its length and its values."""
    unpicklers = [_Unpickler(stream, stream.name) for _ in range(5)]
    if unpicklers[0].load() != _LEGACY_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _system, state, keys = (unpickler.load() for unpickler in unpicklers[1:])

    offsets = {}
    for key in keys:
        (length,) = struct.unpack("<q", stream.read(8))
        offsets[key] = stream.tell()
        stream.seek(offsets[key] + length * _ITEM_BYTES[unpicklers[3].kinds[key]])
    return state, offsets
