"""What a family makes of a config: a ModelSpec, and the stored names of its canonical parts."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ftcluster.errors import UserError
from ftcluster.manifest import Stored
from ftcluster.spec import ModelSpec
from ftcoord.checkpoints.formats import Contents

log = logging.getLogger(__name__)

Shape = tuple[int, ...]

QKV = ("query", "key", "value")
PROJECTIONS = (*QKV, "output", "gate", "up", "down")

# What older code saved and never read: constants, and ChatGLM-6B's copy of its embedding.
_SURPLUS = re.compile(r"inv_freq$|\.(attn|attention)\.(bias|masked_bias)$|^lm_head\.weight$")
_COMPARED_BYTES = 4 << 20


class Source(NamedTuple):
    """A stored tensor, and the canonical tensors whose rows it holds."""

    name: str
    targets: dict[str, Shape]
    transposed: bool
    skipped_rows: int

    @property
    def shape(self) -> Shape:
        shapes = list(self.targets.values())
        shape = (self.skipped_rows + sum(shape[0] for shape in shapes), *shapes[0][1:])
        return shape[::-1] if self.transposed else shape


@dataclass(frozen=True)
class Architecture:
    spec: ModelSpec
    # Canonical part to stored module. Several parts in one key are fused, in that order.
    parts: Mapping[str, str]
    prefix: str = ""  # which stored names may or may not begin with
    biased: Collection[str] = ()  # the matrices that have a bias. Every LayerNorm has one
    tied: bool = False  # the head is the embedding
    transposed: bool = False  # the layers' matrices are stored [in, out]
    qkv_groups: int = 1  # a fused QKV repeats query, key, value this many times
    embedding_size: int | None = None  # if it is not the hidden size
    skipped_positions: int = 0  # unused leading rows of the position table

    def sources(self) -> Iterator[Source]:
        for key, module in self.parts.items():
            scope, dot, fused = key.rpartition(".")
            parts = fused.split()
            shapes = {scope + dot + part: self._shape(part) for part in parts}
            yield Source(
                f"{module}.weight",
                {f"{name}.weight": shape for name, shape in shapes.items()},
                transposed=self.transposed and parts[0] in PROJECTIONS,
                skipped_rows=self.skipped_positions if fused == "positions" else 0,
            )
            if parts[0] in self.biased or (fused.endswith("norm") and self.spec.norm == "layer"):
                biases = {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
                yield Source(f"{module}.bias", biases, transposed=False, skipped_rows=0)

    def shapes(self) -> dict[str, Shape]:
        """The canonical tensors that the config promises."""
        shapes = {name: s for source in self.sources() for name, s in source.targets.items()}
        if self.tied and "head.bias" not in shapes:
            shapes.pop("head.weight", None)
        return shapes

    def locate(self, contents: Contents, model: str) -> dict[str, Stored]:
        """Find every canonical tensor in a checkpoint, and check its shape."""
        names = {name.removeprefix(self.prefix): name for name in contents.names()}
        if "head" in self.parts and "lm_head.weight" in names:  # a state_dict's name for any head
            names.setdefault(f"{self.parts['head']}.weight", names["lm_head.weight"])
        if self.tied and "head" in self.parts:  # either of the two may be the one that is stored
            tables = [f"{self.parts[part]}.weight" for part in ("embedding", "head")]
            for table, other in (tables, tables[::-1]):
                if other in names:
                    names.setdefault(table, names[other])

        tensors: dict[str, Stored] = {}
        for source in self.sources():
            if (name := names.pop(source.name, None)) is None:
                raise UserError(
                    f"{model} lacks the tensor {source.name}, which its config calls for; "
                    "check that the weights are complete and belong to this config"
                )
            if (stored := contents.tensor(name)).shape != source.shape:
                raise UserError(
                    f"{model} stores {name} with the shape {list(stored.shape)}, but its config "
                    f"calls for {list(source.shape)}; check that the weights belong to this config"
                )
            tensors |= self._split(stored, source)

        if unused := [name for name in names.values() if not _SURPLUS.search(name)]:
            log.warning("the config has no use for %d tensors, such as %r", len(unused), unused[0])
        # As in transformers, a stored head that differs from the embedding overrules the config.
        shared = self.tied and "head.weight" in tensors and "head.bias" not in tensors
        if shared and _equal(tensors["head.weight"], tensors["embedding.weight"], contents):
            del tensors["head.weight"]
        return tensors

    def _split(self, stored: Stored, source: Source) -> dict[str, Stored]:
        stored = stored.transpose() if source.transposed else stored
        stored = stored.narrow(0, source.skipped_rows, stored.shape[0])
        if len(source.targets) == 1:
            return dict.fromkeys(source.targets, stored)
        groups = self.qkv_groups if len(source.targets) == len(QKV) else 1
        pieces: dict[str, list[Stored]] = {name: [] for name in source.targets}
        row = 0
        for _ in range(groups):
            for name, shape in source.targets.items():
                pieces[name].append(stored.narrow(0, row, row := row + shape[0] // groups))
        return {name: Stored.join(rows, axis=0) for name, rows in pieces.items()}

    def _shape(self, part: str) -> Shape:
        spec = self.spec
        hidden, embedding = spec.hidden_size, self.embedding_size or spec.hidden_size
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        shapes: dict[str, Shape] = {
            "embedding": (spec.vocab_size, embedding),
            "positions": (spec.max_positions, hidden),
            "project_in": (hidden, embedding),
            "query": (queries, hidden),
            "key": (keys, hidden),
            "value": (keys, hidden),
            "query_norm": (spec.head_size,),
            "key_norm": (spec.head_size,),
            "output": (hidden, queries),
            "gate": (spec.mlp_size, hidden),
            "up": (spec.mlp_size, hidden),
            "down": (hidden, spec.mlp_size),
            "project_out": (embedding, hidden),
            "head": (spec.vocab_size, embedding),
        }
        return shapes.get(part, (hidden,))


def each_layer(spec: ModelSpec, scope: str, parts: Mapping[str, str]) -> dict[str, str]:
    """One layer's parts for all layers, which are stored as `scope`.0, `scope`.1 and so on."""
    return {
        f"layers.{layer}.{part}": f"{scope}.{layer}.{module}"
        for layer in range(spec.layers)
        for part, module in parts.items()
    }


def post_norm(spec: ModelSpec, parts: Mapping[str, str]) -> dict[str, str]:
    """Move each norm that follows its branch to the start of the next: see ModelSpec.residual."""
    norms = [f"layers.{n}.{part}_norm" for n in range(spec.layers) for part in ("attention", "mlp")]
    moved = dict(zip(norms, [*norms[1:], "final_norm"], strict=True))
    return {moved.get(part, part): module for part, module in parts.items()}


def _equal(a: Stored, b: Stored, contents: Contents) -> bool:
    blocks = zip(a.row_blocks(_COMPARED_BYTES), b.row_blocks(_COMPARED_BYTES), strict=True)
    files = contents.files
    return a == b or (
        a.dtype == b.dtype and all(np.array_equal(x.read(files), y.read(files)) for x, y in blocks)
    )
