"""Finds the tensors in weight files, without reading their values."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ftcluster.errors import UserError
from ftcluster.formats import Format
from ftcluster.manifest import ITEM_BYTES, File, Stored, StoredDtype, View
from ftcoord.checkpoints.pickles import read_pickled
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.weight_files import USUAL_NAMES, WeightFiles, choose_weights

log = logging.getLogger(__name__)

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
    "U8": "uint8",
    "F8_E4M3": "uint8",
}
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_COMPARED_BYTES = 4 << 20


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


def read_contents(
    repository: Repository, wanted: Callable[[str], bool] = lambda _: True
) -> Contents:
    """A shard is fetched and read only if the index names a `wanted` tensor in it."""
    chosen, rival = choose_weights(repository)
    contents = _read(repository, chosen, wanted)
    if rival:
        both = f"{repository} has both {chosen.name} and the shards of {rival.name}"
        if repository.immutable:  # the shards would have to be fetched, and cannot be deleted
            log.warning("%s; the first is served, as by transformers", both)
        elif not _same_weights(contents, _read(repository, rival, wanted)):
            raise UserError(f"{both}, and their weights differ; delete the older of the two")
    if "adapter_config.json" in repository.names:
        log.warning(
            "%s has an adapter (adapter_config.json) beside %s, which is served without it; "
            "unless it is merged into those weights already, merge it first",
            repository,
            chosen.name,
        )
    return contents


def has_weights(repository: Repository) -> bool:
    return any(name in repository.names for name in USUAL_NAMES)


def _read(repository: Repository, weights: WeightFiles, wanted: Callable[[str], bool]) -> Contents:
    """Of the copies of a tensor, the one in the shard that the index names counts."""
    names = weights.files(wanted)
    contents = Contents(repository)
    copies: dict[str, dict[str, tuple[str, Stored | None]]] = {}  # by tensor, then by file
    for name, path in zip(names, repository.fetch(names), strict=True):
        for tensor, copy in _read_file(contents, path).items():
            copies.setdefault(tensor, {})[name] = copy

    misplaced = []
    for tensor, held in copies.items():
        shard = weights.shard_of.get(tensor)
        if shard in held:
            held = {shard: held[shard]}
        elif shard in names:
            misplaced.append(tensor)
        elif shard:
            continue  # its own shard is not wanted
        (first, (kind, stored)), *others = held.items()
        for name, (_, other) in others:
            if not same_values(stored, contents, other, contents):
                raise UserError(
                    f"{first} and {name} of {repository} hold different values for {tensor}, "
                    f"and {weights.name} names neither; save the model again, into an empty folder"
                )
        contents.kinds[tensor] = kind
        if stored:
            contents.tensors[tensor] = stored
    if misplaced:
        tensor = misplaced[0]
        log.warning(
            "%s puts %s in %s, but it is in %s; check that the shards were saved together",
            repository.label(weights.name),
            tensor,
            weights.shard_of[tensor],
            ", ".join(copies[tensor]),
        )
    return contents


def _read_file(contents: Contents, path: Path) -> dict[str, tuple[str, Stored | None]]:
    """Register a file, and return the type and the place of each of its tensors."""
    file = contents.add_file(path)
    size = contents.files[file].size
    read = _read_safetensors if path.suffix == ".safetensors" else read_pickled
    try:
        with path.open("rb") as stream:
            return {
                name: (kind, _stored(name, kind, view._replace(file=file), size))
                for name, (kind, view) in read(stream).items()
            }
    except (UserError, OSError):
        raise
    except Exception as error:  # a damaged header can fail a parser in any way
        raise UserError(  # the link's target, or the hub's client would only link it again
            f"{path.resolve()} is truncated or damaged ({error}); delete it and fetch it again"
        ) from None


def _same_weights(whole: Contents, shards: Contents) -> bool:
    return all(
        same_values(whole.tensors.get(name), whole, stored, shards)
        for name, stored in shards.tensors.items()
    )


def same_values(a: Stored | None, of_a: Contents, b: Stored | None, of_b: Contents) -> bool:
    if a is None or b is None:
        return a is b
    if of_a is of_b and a == b:
        return True
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    blocks = zip(a.row_blocks(_COMPARED_BYTES), b.row_blocks(_COMPARED_BYTES), strict=True)
    return all(np.array_equal(x.read(of_a.files), y.read(of_b.files)) for x, y in blocks)


def _stored(name: str, kind: str, view: View, file_bytes: int) -> Stored | None:
    """A tensor whose strides count values, or None if it is of no use."""
    if kind not in _DTYPES or 0 in view.shape:
        return None  # which matters only if the model needs it
    if not view.shape:
        view = view._replace(shape=(1,), strides=(1,))
    item_bytes = ITEM_BYTES[dtype := _DTYPES[kind]]
    view = view._replace(strides=tuple(stride * item_bytes for stride in view.strides))
    if min(view.offset, *view.shape, *view.strides) < 0:
        raise ValueError(f"{name} has a negative size")
    if view.offset + view.extent(item_bytes) > file_bytes:
        raise ValueError(f"{name} lies past its end")
    return Stored(dtype=dtype, views=(view,))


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
