"""A weight, and the two kinds of module that all parts are made of: projections and norms.

Canonical names are part of the format of a worker's cache, so they never change.
"""

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Literal, NamedTuple

from ftcluster.formats import Floats, Format, Shape
from ftcluster.records import Frozen


class Split(Enum):
    """What each of a stage's ranks holds of a weight."""

    WHOLE = "whole"
    OUTPUTS = "outputs"  # an equal share of the rows
    INPUTS = "inputs"  # an equal share of the columns, so the ranks' results must be summed
    FIRST_RANK = "first rank"  # the others hold nothing

    @property
    def axis(self) -> int | None:
        return {Split.OUTPUTS: 0, Split.INPUTS: 1}.get(self)


class Weight(NamedTuple):
    name: str  # such as layers.3.query.weight
    shape: Shape  # a matrix is [outputs, inputs]
    split: Split = Split.WHOLE
    fewest_bits: int = 16  # to which the keys `dtype` and `quantization` may round it
    format: Format = Floats(held_as="float32")  # the ModelSpec decides that of a matrix
    use: float = 1.0  # the share of the tokens that meet it
    held: Floats | None = None  # if a worker must expand it to floats, whatever its format

    def plane_name(self, kind: str) -> str:
        return self.name if kind == "weight" else self.name.removesuffix("weight") + kind

    def shape_on(self, ranks: int) -> Shape:
        """Of the share that one of so many ranks holds."""
        axes = enumerate(self.shape)
        return tuple(size // ranks if axis == self.split.axis else size for axis, size in axes)

    def bytes_on(self, ranks: int) -> int:
        return (self.held or self.format).held_bytes(self.shape, self.shape_on(ranks))


def within(scope: str, weights: Iterable[Weight]) -> Iterator[Weight]:
    return (weight._replace(name=f"{scope}.{weight.name}") for weight in weights)


def projection(name: str, shape: Shape, split: Split, *, bias: bool) -> Iterator[Weight]:
    yield Weight(f"{name}.weight", shape, split, fewest_bits=4)
    if bias:
        # Results that are summed must get the bias only once.
        yield Weight(
            f"{name}.bias", shape[:1], Split.FIRST_RANK if split is Split.INPUTS else split
        )


class Norm(Frozen):
    """It multiplies by gain * (offset + the stored weight)."""

    kind: Literal["layer", "rms"]
    eps: float
    gain: float = 1.0
    offset: float = 0.0


def norm_weights(name: str, norm: Norm | None, size: int) -> Iterator[Weight]:
    if norm:
        yield Weight(f"{name}.weight", (size,))
    if norm and norm.kind == "layer":
        yield Weight(f"{name}.bias", (size,))
