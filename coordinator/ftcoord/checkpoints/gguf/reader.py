"""A model in one GGUF file, or in several parts. Its headers are checked before a download."""

import numpy as np
from numpy.typing import NDArray

from ftcluster.errors import UserError
from ftcluster.formats import Floats, Format, GgufBlocks
from ftcluster.manifest import ITEM_BYTES, Stored, StoredDtype, View
from ftcluster.spec import ModelSpec
from ftcoord.checkpoints.contents import Contents
from ftcoord.checkpoints.gguf.description import Description, ReadVector
from ftcoord.checkpoints.gguf.files import choose_parts
from ftcoord.checkpoints.gguf.header import (
    FLOAT_TYPES,
    MAX_HEADER_BYTES,
    Header,
    TensorInfo,
    read_header,
)
from ftcoord.checkpoints.gguf.mapping import architecture_of
from ftcoord.checkpoints.names import Names
from ftcoord.checkpoints.reader import Located, Reader
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers import Tokenizer, gguf

# The keys under general.sampling, by their names in generation_config.json.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufReader(Reader):
    def __init__(self, repository: Repository) -> None:
        self._repository, self._names = repository, choose_parts(repository)
        self._headers = [self._peek(name) for name in self._names]
        self._keys = Settings(self._headers[0].keys, repository.label(self._names[0]))
        self._tensors: dict[str, TensorInfo] = {}
        self._contents = Contents(repository)
        for file, header in enumerate(self._headers):
            self._check_part(file, header)
            self._tensors |= header.tensors
            for name, tensor in header.tensors.items():
                self._contents.tensors[name] = _stored(file, tensor)

    def describe(self) -> ModelSpec:
        return self._locate(read=lambda _: np.ones(1, np.float32)).spec

    def generation(self) -> Settings:
        given = self._keys.within("general.sampling").values
        values = {name: given.get(key) for name, key in _SAMPLING.items()}
        values |= {"do_sample": "temp" in given, "eos_token_id": gguf.end_ids(self._keys)}
        return Settings(values, self._keys.origin)

    def tokenizer(self, trust_remote_code: bool) -> Tokenizer | None:
        return gguf.load(self._keys)

    def fetch(self) -> Located:
        contents = self._contents
        for path, header in zip(self._repository.fetch(self._names), self._headers, strict=True):
            if contents.files[contents.add_file(path)].size != header.file_size:
                raise UserError(f"{path} changed while it was being opened; start again")

        def read(name: str) -> NDArray[np.float32]:
            return contents.tensors[name].read(contents.files).view(np.float32)

        return self._locate(read)

    def _locate(self, read: ReadVector) -> Located:
        origin = self._keys.origin
        architecture = architecture_of(Description(self._keys, self._tensors, read))
        names = Names({name: name for name in self._tensors})
        places = (names.place(source.name) for source in architecture.sources())
        known = {place.name for place in places if place}
        if unknown := [n for n in self._tensors if n not in known and architecture.needs(n)]:
            raise UserError(f"{origin} has the tensor {unknown[0][:80]!r}, which is not supported")

        # A file of floats is a plain checkpoint. In any other, each matrix stays as it is.
        matrices = {name: t.type for name, t in self._tensors.items() if len(t.shape) > 1}
        is_plain = set(matrices.values()) <= set(FLOAT_TYPES)
        usual = matrices.get(f"{architecture.parts['layers.0.output']}.weight", "F32")
        self._contents.formats = {
            name: _format(tensor.type)
            for name, tensor in self._tensors.items()
            if tensor.type not in FLOAT_TYPES
            or (name in matrices and not (is_plain and tensor.type == usual))
        }
        spec, tensors = architecture.locate(self._contents, origin)
        if is_plain:
            spec = spec.replace(dtype=FLOAT_TYPES[usual])
        return Located(spec, self._contents.files, tensors)

    def _peek(self, name: str) -> Header:
        with self._repository.peek(name, MAX_HEADER_BYTES) as (stream, size):
            return read_header(stream, size, self._repository.label(name))

    def _check_part(self, file: int, header: Header) -> None:
        name, parts = self._repository.label(self._names[file]), len(self._names)
        split = Settings(header.keys, name).within("split")
        number, count = split.get("no", int, 0), split.get("count", int, 1) or 1
        if (number, count) != (file, parts):
            raise UserError(
                f"{name} is part {number + 1} of {count} of a model; keep all the parts together, "
                "under their names that end in -00001-of-0000N.gguf"
            )
        if repeated := self._tensors.keys() & header.tensors.keys():
            raise UserError(f"{name} repeats {min(repeated)[:80]!r}; fetch all the parts again")


def _format(kind: str) -> Format:
    return Floats(held_as=FLOAT_TYPES[kind]) if kind in FLOAT_TYPES else GgufBlocks(type=kind)


def _stored(file: int, tensor: TensorInfo) -> Stored:
    dtype: StoredDtype = FLOAT_TYPES.get(tensor.type) or "uint8"
    shape = (*tensor.shape[:-1], tensor.row_bytes // ITEM_BYTES[dtype])
    return Stored(
        dtype=dtype, views=(View.row_major(file, tensor.offset, shape, ITEM_BYTES[dtype]),)
    )
