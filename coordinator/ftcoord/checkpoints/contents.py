"""Finds the tensors in weight files, without reading their values."""

import json
from pathlib import Path
from typing import BinaryIO

from ftcluster.errors import UserError
from ftcluster.formats import Format
from ftcluster.manifest import ITEM_BYTES, File, Stored, StoredDtype, View
from ftcoord.checkpoints.pickles import read_pickled
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings

# In order of preference. Each may instead be in shards, which NAME.index.json lists.
_FORMATS = ("model.safetensors", "pytorch_model.bin")
_DTYPES: dict[str, StoredDtype] = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    # Only quantised checkpoints have these.
    "I32": "int32",
    "I8": "uint8",
    "F8_E4M3": "uint8",
}
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class Contents:
    """The tensors of a checkpoint's files, under their stored names."""

    def __init__(self, repository: Repository) -> None:
        self._immutable = repository.immutable
        self.files: list[File] = []
        self.tensors: dict[str, Stored] = {}
        self.kinds: dict[str, str] = {}  # each tensor's type, as its file names it
        self.formats: dict[str, Format] = {}  # where the file itself names them

    def names(self) -> list[str]:
        return list(self.kinds | self.tensors)

    def add_file(self, path: Path) -> int:
        """Register a file, and return its number."""
        with path.open("rb") as stream:
            if stream.read(64).startswith(b"version https://git-lfs"):
                raise UserError(
                    f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` there"
                )
        self.files.append(File.at(path, self._immutable))
        return len(self.files) - 1


def read_contents(repository: Repository) -> Contents:
    contents = Contents(repository)
    for path in _fetch_weights(repository):
        file = contents.add_file(path)
        read = _read_safetensors if path.suffix == ".safetensors" else read_pickled
        try:
            with path.open("rb") as stream:
                for name, (kind, view) in read(stream).items():
                    _add(contents, name, kind, view._replace(file=file))
        except (UserError, OSError):
            raise
        except Exception as error:  # a damaged header can fail a parser in any way
            raise UserError(  # the link's target, or the hub's client would only link it again
                f"{path.resolve()} is truncated or damaged ({error}); delete it and fetch it again"
            ) from None
    return contents


def has_weights(repository: Repository) -> bool:
    return any(name.removesuffix(".index.json") in _FORMATS for name in repository.names)


def _fetch_weights(repository: Repository) -> list[Path]:
    """Fetch the files of one format only."""
    for name in _FORMATS:
        if name in repository.names:
            return repository.fetch([name])
        if (index := f"{name}.index.json") in repository.names:
            shards = Settings.read(*repository.fetch([index])).get("weight_map", dict[str, str])
            return repository.fetch(sorted(set(shards.values())))
    raise UserError(
        f"{repository} has no {' or '.join(_FORMATS)}, whole or in shards; "
        "name a checkpoint that transformers saved, or a GGUF file"
    )


def _add(contents: Contents, name: str, kind: str, view: View) -> None:
    """Add a tensor whose strides count values."""
    contents.kinds[name] = kind
    if kind not in _DTYPES or 0 in view.shape:
        return  # which matters only if the model needs it
    if not view.shape:
        view = view._replace(shape=(1,), strides=(1,))
    item_bytes = ITEM_BYTES[dtype := _DTYPES[kind]]
    view = view._replace(strides=tuple(stride * item_bytes for stride in view.strides))
    if min(view.offset, *view.shape, *view.strides) < 0:
        raise ValueError(f"{name} has a negative size")
    if view.offset + view.extent(item_bytes) > contents.files[view.file].size:
        raise ValueError(f"{name} lies past its end")
    contents.tensors[name] = Stored(dtype=dtype, views=(view,))


def _read_safetensors(stream: BinaryIO) -> dict[str, tuple[str, View]]:
    """The format is the length of a JSON header, the header, and the values."""
    length = int.from_bytes(stream.read(8), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError("it has no safetensors header")
    header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        kind, (start, stop) = entry["dtype"], entry["data_offsets"]
        view = View.row_major(0, 8 + length + start, entry["shape"], 1)
        if kind in _DTYPES and view.extent(1) * ITEM_BYTES[_DTYPES[kind]] != stop - start:
            raise ValueError(f"the size of {name} does not match its shape")
        tensors[name] = kind, view
    return tensors
