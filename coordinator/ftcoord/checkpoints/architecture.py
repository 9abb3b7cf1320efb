"""What a family makes of a config: a ModelSpec, and the stored names of its canonical parts."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ftcluster.errors import UserError
from ftcluster.formats import Format, Shape
from ftcluster.manifest import Stored
from ftcluster.spec import ModelSpec, Weight
from ftcoord.checkpoints.contents import Contents, same_values
from ftcoord.checkpoints.modules import Finder, Found
from ftcoord.checkpoints.names import Names, unwrapped
from ftcoord.checkpoints.quantisers import Quantiser

log = logging.getLogger(__name__)

_SURPLUS = re.compile(
    # What older code saved and never read: constants, and ChatGLM-6B's copy of its embedding.
    r"inv_freq$|\.(attn|attention)\.(bias|masked_bias)$|^lm_head\.weight$"
    # What quantisers save for rounding the activations and the cache, and for themselves.
    r"|\.(input|output|activation|k|v|kv)_(scale|scale_ub|zero_point)$|\.weight_shape$"
)
# Towers for images and sound, and heads that predict further tokens.
_NOT_TEXT = re.compile(
    r"^(model\.)?(vision_\w+|visual|audio_tower|multi_modal_projector|embed_(vision|audio)|mtp)\."
)
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


class Source(NamedTuple):
    """A stored tensor, and the weights whose rows it holds."""

    name: str
    targets: list[Weight]
    transposed: bool = False
    skipped_rows: int = 0

    @property
    def shape(self) -> Shape:
        """As [outputs, inputs], however it is stored."""
        rows = self.skipped_rows + sum(target.shape[0] for target in self.targets)
        return rows, *self.targets[0].shape[1:]


@dataclass(frozen=True)
class Architecture:
    spec: ModelSpec
    # Canonical part to stored module. Several parts in one key are fused, in that order.
    # The order of the keys is part of a checkpoint's id, and so of the workers' caches.
    parts: Mapping[str, str]
    prefix: str = ""  # which stored names may or may not begin with
    tied: bool = False  # the config says that the head is the embedding
    transposed: str = ""  # what is in the keys of the parts whose matrices are stored [in, out]
    qkv_groups: int = 1  # a fused QKV repeats query, key, value this many times
    skipped_positions: int = 0  # unused leading rows of the position table
    # What takes the place of `parts` where its modules are missing, as with experts in one stack.
    other_parts: Mapping[str, str] = field(default_factory=dict)
    unneeded: tuple[str, ...] = ()  # how the names begin of further tensors that it may have

    def needs(self, stored_name: str) -> bool:
        name = unwrapped(stored_name)
        return not (
            _NOT_TEXT.match(name) or name.removeprefix(self.prefix).startswith(self.unneeded)
        )

    def promised_spec(self, quantiser: Quantiser | None) -> ModelSpec:
        """The spec, as far as the config alone tells."""
        formats: dict[str, Format] = {}
        for source in self.sources() if quantiser and quantiser.formats else ():
            module = self.prefix + source.name.removesuffix(".weight")
            if quantiser and source.targets[0].fewest_bits == 4 and not quantiser.skips(module):
                formats |= {target.name: quantiser.formats[0] for target in source.targets}
        return self._spec_with(formats, tied=self.tied or "head" not in self.parts)

    def sources(self) -> Iterator[Source]:
        weights = self.spec.weights()
        for key, module in self.parts.items():
            scope, dot, fused = key.rpartition(".")
            parts = [scope + dot + part for part in fused.split()]
            targets = [weights[f"{part}.weight"] for part in parts]
            is_matrix = len(targets[0].shape) == 2
            yield Source(
                f"{module}.weight",
                targets,
                transposed=is_matrix and bool(self.transposed) and self.transposed in key,
                skipped_rows=self.skipped_positions if fused == "positions" else 0,
            )
            if f"{parts[0]}.bias" in weights:
                yield Source(f"{module}.bias", [weights[f"{part}.bias"] for part in parts])

    def locate(
        self, contents: Contents, model: str, quantiser: Quantiser | None = None
    ) -> tuple[ModelSpec, dict[str, Stored]]:
        """Find every canonical tensor in a checkpoint, and check its shape."""
        names = Names(self._stored_names(contents, model))
        finder = Finder(contents, names, model, quantiser)
        formats: dict[str, Format] = {}
        tensors: dict[str, Stored] = {}
        for source in self._as_stored(names).sources():
            found = finder.find(source.name, source.shape, transposed=source.transposed)
            tensors |= self._split(found, source, model)
            if found.format:
                formats |= {target.name: found.format for target in source.targets}
        _check_experts(self.spec, formats, model)
        others = (name for name in contents.names() if name not in finder.used)
        if unused := [name for name in others if self.needs(name) and not _is_surplus(name)]:
            log.warning("the config has no use for %d tensors, such as %r", len(unused), unused[0])

        # As in transformers, a stored head that differs from the embedding overrules the config.
        tied = "head" not in self.parts
        if self.tied and not (tied or self.spec.head.bias or "head.weight" in formats):
            head, embedding = tensors["head.weight"], tensors["embedding.weight"]
            tied = same_values(head, contents, embedding, contents)
            if tied:
                del tensors["head.weight"]
        return self._spec_with(formats, tied=tied), tensors

    def _as_stored(self, names: Names) -> Architecture:
        def missing(parts: Mapping[str, str]) -> int:
            return sum(not names.has_module(module) for module in parts.values())

        if self.other_parts and missing(self.other_parts) < missing(self.parts):
            return replace(self, parts=self.other_parts)
        return self

    def _spec_with(self, formats: dict[str, Format], *, tied: bool) -> ModelSpec:
        """A head with a bias is a matrix of its own, even where its values are the embedding's."""
        head = self.spec.head.replace(tied=tied and not self.spec.head.bias)
        return self.spec.replace(head=head, formats=formats)

    def _stored_names(self, contents: Contents, model: str) -> dict[str, str]:
        """The checkpoint's names, by how `parts` spells them."""
        names: dict[str, str] = {}
        for name in contents.names():
            first = names.setdefault(unwrapped(name).removeprefix(self.prefix), name)
            a, b = contents.tensors.get(first), contents.tensors.get(name)
            if a and b and name.endswith(".weight") and not same_values(a, contents, b, contents):
                raise UserError(
                    f"{model} has different values for {first} and {name}, which name one tensor; "
                    "save it again from one model"
                )
        if "head" in self.parts and "lm_head.weight" in names:  # a state_dict's name for any head
            names.setdefault(f"{self.parts['head']}.weight", names["lm_head.weight"])
        if self.tied and "head" in self.parts:  # either of the two may be the one that is stored
            tables = [f"{self.parts[part]}.weight" for part in ("embedding", "head")]
            for table, other in (tables, tables[::-1]):
                if other in names:
                    names.setdefault(table, names[other])
        return names

    def _split(self, found: Found, source: Source, model: str) -> dict[str, Stored]:
        """Give each target its rows of each plane."""
        is_qkv = len(source.targets) == 3
        groups = self.qkv_groups if is_qkv else 1
        runs: dict[str, list[range]] = {target.name: [] for target in source.targets}
        row = source.skipped_rows
        for target in source.targets * groups:
            runs[target.name].append(range(row, row + target.shape[0] // groups))
            row = runs[target.name][-1].stop

        tensors = {}
        for kind, stored in found.planes.items():
            step = found.format.planes(source.shape)[kind].steps[0] if found.format else 1
            for target in source.targets:
                if step and any(run.start % step for run in runs[target.name]):
                    raise UserError(
                        f"{model} fuses matrices in {source.name} at rows that are no multiple of "
                        f"{step}, so its {kind} cannot be divided; quantise it by channel"
                    )
                pieces = [stored]
                if step:
                    pieces = [
                        stored.narrow(0, run.start // step, -(-run.stop // step))
                        for run in runs[target.name]
                    ]
                is_cut = len(source.targets) > 1 and len(stored.views) == 1
                tensors[target.plane_name(kind)] = (
                    Stored.join(pieces, axis=0) if is_cut or len(pieces) > 1 else pieces[0]
                )
        return tensors


def each_layer(spec: ModelSpec, scope: str, parts: Mapping[str, str]) -> dict[str, str]:
    """One layer's parts for all layers, which are stored as `scope`.0, `scope`.1 and so on."""
    every: dict[str, str] = {}
    for layer in range(len(spec.layers)):
        every |= layer_parts(spec, layer, scope, parts)
    return every


def layer_parts(
    spec: ModelSpec, layer: int, scope: str, parts: Mapping[str, str]
) -> dict[str, str]:
    """Those of the parts that the layer has. One with a * in it stands for each expert."""
    weights = {weight.name for weight in spec.layers[layer].weights(spec.hidden_size)}

    def has(part: str) -> bool:
        return f"{part.split()[0]}.weight" in weights

    found = {}
    for part, module in parts.items():
        for number in map(str, itertools.count() if "*" in part else [0]):
            if not has(own := part.replace("*", number)):
                break
            found[f"layers.{layer}.{own}"] = f"{scope}.{layer}.{module.replace('*', number)}"
    return found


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


def _is_surplus(stored_name: str) -> bool:
    return bool(_SURPLUS.search(unwrapped(stored_name)))


def _check_experts(spec: ModelSpec, formats: Mapping[str, Format], model: str) -> None:
    """One kernel multiplies all of a layer's experts."""
    for name in spec.weights() if formats else ():
        if formats.get(name) != formats.get(first := _EXPERT.sub("0", name)):
            raise UserError(
                f"{model} stores {name} in another format than {first}; "
                "quantise all of a layer's experts alike"
            )
