"""Which tensors, and which slice of each, a worker holds."""

from collections.abc import Iterable
from typing import NamedTuple

from ftcluster.spec import ModelSpec

_INPUT_PARTS = {"embedding", "positions", "project_in", "embedding_norm"}
_OUTPUT_PARTS = {"final_norm", "project_out", "head"}
_SPLIT_BY_OUTPUT = {"query", "key", "value", "gate", "up"}
_SPLIT_BY_INPUT = {"output", "down"}


class Role(NamedTuple):
    """A worker's place in the pipeline: its layers, and its rank among those that share them."""

    layers: range
    rank: int = 0
    ranks: int = 1


class Shard(NamedTuple):
    """Slice number `part` of the `parts` equal slices of a tensor along `axis`."""

    name: str
    axis: int = 0
    part: int = 0
    parts: int = 1


def shards_for(spec: ModelSpec, names: Iterable[str], role: Role) -> list[Shard]:
    """Pick a role's shards from a model's tensor names. Rank 0 alone holds the model's two ends."""
    names = list(names)
    ends: set[str] = set()
    if role.rank == 0 and role.layers.start == 0:
        ends |= _INPUT_PARTS
    if role.rank == 0 and role.layers.stop == spec.layers:
        ends |= _OUTPUT_PARTS if "head.weight" in names else _OUTPUT_PARTS | {"embedding"}

    shards = []
    for name in names:
        match name.split("."):
            case ["layers", layer, part, kind] if int(layer) in role.layers:
                if part in _SPLIT_BY_OUTPUT:
                    shards.append(Shard(name, 0, role.rank, role.ranks))
                elif part not in _SPLIT_BY_INPUT:
                    shards.append(Shard(name))
                elif kind == "weight":
                    shards.append(Shard(name, int(role.ranks > 1), role.rank, role.ranks))
                elif role.rank == 0:  # the ranks' results are summed, so one adds the bias
                    shards.append(Shard(name))
            case [part, _] if part in ends:
                shards.append(Shard(name))
    return shards
