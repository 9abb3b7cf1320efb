"""What every format says about itself: its tensors in a checkpoint, and its size in memory."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ftcluster.records import Frozen

Shape = tuple[int, ...]


class Plane(NamedTuple):
    """One of the tensors that make up a weight, such as its codes or its scales.

    Its axes are the weight's. Along each, the weight can be cut at multiples of `steps`, and the
    plane in proportion. A step of 0 means that every piece needs that axis whole.
    """

    shape: Shape
    steps: tuple[int, ...]


class BaseFormat(Frozen, ABC):
    @property
    @abstractmethod
    def name(self) -> str:
        """As users know it."""

    @abstractmethod
    def planes(self, shape: Shape) -> dict[str, Plane]:
        """By what takes the place of "weight" at the end of the canonical name."""

    @abstractmethod
    def held_bytes(self, shape: Shape) -> int:
        """What a weight of this shape takes in a worker's memory."""
