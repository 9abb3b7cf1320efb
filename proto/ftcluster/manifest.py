"""Where a model's canonical tensors lie in its checkpoint's files.

A tensor is a concatenation of strided views on raw bytes. That describes every file format, a
transposed matrix and a fused projection alike, so a checkpoint is read as it is, unconverted.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcluster.errors import UserError
from ftcluster.records import DTYPE_BYTES, Dtype, Frozen
from ftcluster.shards import Shard

Bits = NDArray[np.unsignedinteger]  # a tensor's values as bit patterns: numpy has no bfloat16

StoredDtype = Dtype | Literal["uint8", "int32"]
ITEM_BYTES: dict[str, int] = {"uint8": 1, "int32": 4, **DTYPE_BYTES}  # type: ignore[dict-item]


class File(NamedTuple):
    """A file, and enough of its status to tell it from a copy or a later version."""

    path: str
    size: int
    inode: int
    modified_ns: int
    immutable: bool  # the path names the content, so a file that replaces this one is its equal

    @classmethod
    def at(cls, path: Path, immutable: bool) -> File:
        return cls(str(path.resolve()), *_identity(path.stat()), immutable)

    def is_here(self) -> bool:
        """Whether this process can read this very file."""
        try:
            with Path(self.path).open("rb") as stream:
                return self._is_open_as(stream)
        except OSError:
            return False

    def read_into(self, target: Bits, offset: int) -> None:
        # Not mmap: a mapped file that somebody overwrites kills its reader with SIGBUS.
        try:
            with Path(self.path).open("rb") as stream:
                stream.seek(offset)
                whole = stream.readinto(target.data) == target.nbytes
                same = self.immutable or self._is_open_as(stream)
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        if not (whole and same):
            raise UserError(f"{self.path} has changed since ftcoord opened it; restart ftcoord")

    def _is_open_as(self, stream: BinaryIO) -> bool:
        return (self.size, self.inode, self.modified_ns) == _identity(os.fstat(stream.fileno()))


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_ino, status.st_mtime_ns


class View(NamedTuple):
    file: int  # an index into Manifest.files
    offset: int  # in bytes, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def row_major(cls, file: int, offset: int, shape: Sequence[int], item_bytes: int) -> View:
        strides = (item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(file, offset, tuple(shape), tuple(strides))

    def extent(self, item_bytes: int) -> int:
        """The bytes from the first value to the end of the last."""
        steps = zip(self.shape, self.strides, strict=True)
        return item_bytes + sum((size - 1) * stride for size, stride in steps)

    def narrow(self, axis: int, start: int, stop: int) -> View:
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape)


class Stored(Frozen):
    """A vector or a matrix: its views, joined along `axis`."""

    dtype: StoredDtype
    views: tuple[View, ...]
    axis: int = 0

    @classmethod
    def join(cls, pieces: Sequence[Stored], axis: int) -> Stored:
        assert all(piece.axis == axis or len(piece.views) == 1 for piece in pieces)
        views = tuple(view for piece in pieces for view in piece.views)
        return cls(dtype=pieces[0].dtype, views=views, axis=axis)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.views[0].shape)
        shape[self.axis] = sum(view.shape[self.axis] for view in self.views)
        return tuple(shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def is_column_major(self) -> bool:
        strides = self.views[0].strides
        return strides[0] < strides[-1]

    def transpose(self) -> Stored:
        views = tuple(v._replace(shape=v.shape[::-1], strides=v.strides[::-1]) for v in self.views)
        return Stored(dtype=self.dtype, views=views, axis=len(self.shape) - 1 - self.axis)

    def as_row(self) -> Stored:
        """A vector as a matrix of one row."""
        (view,) = self.views
        shape, strides = (1, *view.shape), (view.shape[0] * view.strides[0], *view.strides)
        return self.replace(views=(view._replace(shape=shape, strides=strides),))

    def select(self, index: int) -> Stored:
        """One of a stack, which is a tensor as a file holds it."""
        view = self.views[0].narrow(0, index, index + 1)
        return self.replace(views=(view._replace(shape=view.shape[1:], strides=view.strides[1:]),))

    def as_matrix(self, shape: tuple[int, ...]) -> Stored | None:
        """With neighbouring axes merged, if that gives the shape."""
        (view,), item_bytes = self.views, ITEM_BYTES[self.dtype]
        cuts = range(len(view.shape) + 1)
        shapes = [(math.prod(view.shape[:cut]), math.prod(view.shape[cut:])) for cut in cuts]
        is_plain = view == View.row_major(view.file, view.offset, view.shape, item_bytes)
        if shape not in shapes or not is_plain:
            return None
        return self.replace(views=(View.row_major(view.file, view.offset, shape, item_bytes),))

    def in_file_order(self) -> Stored:
        """Itself or its transpose, whichever has the rows that the file holds in one piece."""
        return self.transpose() if self.is_column_major else self

    def narrow(self, axis: int, start: int, stop: int) -> Stored:
        views = []
        for view in self.views:
            size = view.shape[axis]
            if start < size and stop > 0:
                views.append(view.narrow(axis, max(start, 0), min(stop, size)))
            if axis == self.axis:
                start, stop = start - size, stop - size
        return Stored(dtype=self.dtype, views=tuple(views), axis=self.axis)

    def row_blocks(self, block_bytes: int) -> Iterator[Stored]:
        """Cut into runs of rows, so that a tensor of any size can pass through little memory."""
        rows = self.shape[0]
        step = max(1, block_bytes * rows // self.nbytes)
        return (self.narrow(0, start, start + step) for start in range(0, rows, step))

    def read(self, files: Sequence[File]) -> Bits:
        item_bytes = ITEM_BYTES[self.dtype]
        result: Bits = np.empty(self.shape, f"u{item_bytes}")
        ends = np.cumsum([view.shape[self.axis] for view in self.views[:-1]], dtype=int)
        for view, target in zip(self.views, np.split(result, ends, self.axis), strict=True):
            if target.flags.c_contiguous and target.strides == view.strides:
                files[view.file].read_into(target, view.offset)
            else:
                span = np.empty(view.extent(item_bytes), np.uint8)
                files[view.file].read_into(span, view.offset)
                target[...] = np.ndarray(view.shape, result.dtype, span, strides=view.strides)
        return result


class Manifest(Frozen):
    id: str  # changes whenever the weights do
    files: tuple[File, ...]
    tensors: dict[str, Stored]  # by canonical name
    source: str = ""  # the checkpoint, as its user named it

    def locate(self, shard: Shard) -> Stored:
        tensor = self.tensors[shard.name]
        size = tensor.shape[shard.axis] // shard.parts
        return tensor.narrow(shard.axis, shard.part * size, (shard.part + 1) * size)
