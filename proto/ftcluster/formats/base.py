"""What every format says about itself: its tensors in a checkpoint, and its size in memory."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ftcluster.records import Frozen

Shape = tuple[int, ...]
Arrays = Mapping[str, NDArray[Any]]  # a weight's planes, with any floats as float32


class Plane(NamedTuple):
    """One of the tensors that make up a weight, such as its codes or its scales.

    Its axes are the weight's. Along each, the weight can be cut at multiples of `steps`, and the
    plane in proportion. A step of 0 means that every piece needs that axis whole.
    """

    shape: Shape
    steps: tuple[int, ...]

    @classmethod
    def of(cls, weight: Shape, steps: tuple[int, ...]) -> "Plane":
        """With one value for each step of a weight."""
        sizes = zip(weight, steps, strict=True)
        return cls(tuple(-(-size // step) if step else 1 for size, step in sizes), steps)


class BaseFormat(Frozen, ABC):
    @property
    @abstractmethod
    def name(self) -> str:
        """As users know it."""

    @abstractmethod
    def planes(self, shape: Shape) -> dict[str, Plane]:
        """By what takes the place of "weight" at the end of the canonical name."""

    @abstractmethod
    def held_bytes(self, shape: Shape, share: Shape) -> int:
        """The memory that a worker needs for its share of a weight."""
