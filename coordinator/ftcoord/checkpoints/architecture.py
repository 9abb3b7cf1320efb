"""What a family makes of a config: a ModelSpec, and the stored names of its canonical parts."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ftcluster.errors import UserError
from ftcluster.formats import Shape
from ftcluster.manifest import Stored
from ftcluster.spec import ModelSpec, Weight
from ftcoord.checkpoints.contents import Contents

log = logging.getLogger(__name__)

# What older code saved and never read: constants, and ChatGLM-6B's copy of its embedding.
_SURPLUS = re.compile(r"inv_freq$|\.(attn|attention)\.(bias|masked_bias)$|^lm_head\.weight$")
_COMPARED_BYTES = 4 << 20


class Source(NamedTuple):
    """A stored tensor, and the weights whose rows it holds."""

    name: str
    targets: list[Weight]
    transposed: bool = False
    skipped_rows: int = 0

    @property
    def shape(self) -> Shape:
        rows = self.skipped_rows + sum(target.shape[0] for target in self.targets)
        shape = (rows, *self.targets[0].shape[1:])
        return shape[::-1] if self.transposed else shape


@dataclass(frozen=True)
class Architecture:
    spec: ModelSpec
    # Canonical part to stored module. Several parts in one key are fused, in that order.
    # The order of the keys is part of a checkpoint's id, and so of the workers' caches.
    parts: Mapping[str, str]
    prefix: str = ""  # which stored names may or may not begin with
    tied: bool = False  # the config says that the head is the embedding
    transposed: bool = False  # the layers' matrices are stored [in, out]
    qkv_groups: int = 1  # a fused QKV repeats query, key, value this many times
    skipped_positions: int = 0  # unused leading rows of the position table

    def promised_spec(self) -> ModelSpec:
        """The spec, as far as the config alone tells."""
        return self._with_tie(self.tied or "head" not in self.parts)

    def sources(self) -> Iterator[Source]:
        weights = self.spec.weights()
        for key, module in self.parts.items():
            scope, dot, fused = key.rpartition(".")
            parts = [scope + dot + part for part in fused.split()]
            targets = [weights[f"{part}.weight"] for part in parts]
            yield Source(
                f"{module}.weight",
                targets,
                transposed=self.transposed and bool(scope) and len(targets[0].shape) == 2,
                skipped_rows=self.skipped_positions if fused == "positions" else 0,
            )
            if f"{parts[0]}.bias" in weights:
                yield Source(f"{module}.bias", [weights[f"{part}.bias"] for part in parts])

    def locate(self, contents: Contents, model: str) -> tuple[ModelSpec, dict[str, Stored]]:
        """Find every canonical tensor in a checkpoint, and check its shape."""
        names = self._stored_names(contents)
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

        spec = self.promised_spec()
        if spec.head.tied and "head.weight" in tensors:
            # As in transformers, a stored head that differs overrules the config.
            if _equal(tensors["head.weight"], tensors["embedding.weight"], contents):
                del tensors["head.weight"]
            else:
                spec = self._with_tie(False)
        return spec, tensors

    def _with_tie(self, tied: bool) -> ModelSpec:
        """A head with a bias is a matrix of its own, even where its values are the embedding's."""
        head = self.spec.head
        return self.spec.replace(head=head.replace(tied=tied and not head.bias))

    def _stored_names(self, contents: Contents) -> dict[str, str]:
        """The checkpoint's names, by how `parts` spells them."""
        names = {name.removeprefix(self.prefix): name for name in contents.names()}
        if "head" in self.parts and "lm_head.weight" in names:  # a state_dict's name for any head
            names.setdefault(f"{self.parts['head']}.weight", names["lm_head.weight"])
        if self.tied and "head" in self.parts:  # either of the two may be the one that is stored
            tables = [f"{self.parts[part]}.weight" for part in ("embedding", "head")]
            for table, other in (tables, tables[::-1]):
                if other in names:
                    names.setdefault(table, names[other])
        return names

    def _split(self, stored: Stored, source: Source) -> dict[str, Stored]:
        stored = stored.transpose() if source.transposed else stored
        stored = stored.narrow(0, source.skipped_rows, stored.shape[0])
        if len(source.targets) == 1:
            return {source.targets[0].name: stored}
        is_qkv = len(source.targets) == 3
        groups = self.qkv_groups if is_qkv else 1
        pieces: dict[str, list[Stored]] = {target.name: [] for target in source.targets}
        row = 0
        for _ in range(groups):
            for target in source.targets:
                end = row + target.shape[0] // groups
                pieces[target.name].append(stored.narrow(0, row, end))
                row = end
        return {name: Stored.join(rows, axis=0) for name, rows in pieces.items()}


def each_layer(spec: ModelSpec, scope: str, parts: Mapping[str, str]) -> dict[str, str]:
    """One layer's parts for all layers, which are stored as `scope`.0, `scope`.1 and so on."""
    return {
        f"layers.{layer}.{part}": f"{scope}.{layer}.{module}"
        for layer in range(len(spec.layers))
        for part, module in parts.items()
    }


def post_norm(spec: ModelSpec, parts: Mapping[str, str]) -> tuple[ModelSpec, dict[str, str]]:
    """Move each norm that follows its branch to the start of the next: see LayerSpec.residual."""
    first, *others = spec.layers
    spec = spec.replace(
        layers=(first.replace(attention_norm=None), *others),
        head=spec.head.replace(norm=first.mlp_norm),
    )
    layers = range(len(spec.layers))
    norms = [f"layers.{n}.{part}_norm" for n in layers for part in ("attention", "mlp")]
    moved = dict(zip(norms, [*norms[1:], "final_norm"], strict=True))
    return spec, {moved.get(part, part): module for part, module in parts.items()}


def _equal(a: Stored, b: Stored, contents: Contents) -> bool:
    if a == b:
        return True
    blocks = zip(a.row_blocks(_COMPARED_BYTES), b.row_blocks(_COMPARED_BYTES), strict=True)
    files = contents.files
    return a.dtype == b.dtype and all(
        np.array_equal(x.read(files), y.read(files)) for x, y in blocks
    )
