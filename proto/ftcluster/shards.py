"""Which tensors, and which slice of each, a worker holds."""

import math
from typing import NamedTuple

from ftcluster.errors import UserError
from ftcluster.spec import ModelSpec, Split, Weight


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


def weights_for(spec: ModelSpec, role: Role) -> dict[str, Weight]:
    """Those of which a role holds a share. Rank 0 alone holds the model's two ends."""
    if role.rank == 0:
        return spec.weights(role.layers)
    weights = spec.weights(role.layers, ends=False).items()
    return {name: weight for name, weight in weights if weight.split is not Split.FIRST_RANK}


def shards_of(weight: Weight, role: Role) -> dict[str, Shard]:
    """A role's slice of each of a weight's planes."""
    axis, shards = weight.split.axis, {}
    for kind, plane in weight.format.planes(weight.shape).items():
        name = weight.plane_name(kind)
        if axis is not None and role.ranks > 1 and plane.steps[axis]:
            shards[kind] = Shard(name, axis, role.rank, role.ranks)
        else:
            shards[kind] = Shard(name)
    return shards


def shards_for(spec: ModelSpec, role: Role) -> list[Shard]:
    weights = weights_for(spec, role).values()
    return [shard for weight in weights for shard in shards_of(weight, role).values()]


def check_ranks(spec: ModelSpec, ranks: int) -> None:
    """Refuse a number of ranks among which the layers cannot be divided."""
    divided: dict[str, int] = {}
    for layer in spec.layers:
        divided |= layer.mixer.divided | layer.mlp.divided
    for weight in spec.weights(ends=False).values():
        divided |= _uncuttable(weight)
    if misfit := next((name for name, size in divided.items() if size % ranks), None):
        common = math.gcd(*divided.values())
        sizes = ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)
        raise UserError(
            f"tensor_parallel: {ranks} does not divide the model's {misfit}; sizes that do: {sizes}"
        )


def _uncuttable(weight: Weight) -> dict[str, int]:
    """How many of its format's blocks a weight has along its split, by how a message names them."""
    if (axis := weight.split.axis) is None:
        return {}
    size, planes = weight.shape[axis], weight.format.planes(weight.shape).values()
    step = math.lcm(*(plane.steps[axis] or 1 for plane in planes))
    name = f"{size} {weight.split.value} of {weight.name} in {weight.format.name} blocks of {step}"
    return {name: 1 if size % step else size // step} if step > 1 else {}
