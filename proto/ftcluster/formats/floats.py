"""Weights that a checkpoint stores as plain numbers."""

import math
from typing import Literal

from ftcluster.formats.base import BaseFormat, Plane, Shape
from ftcluster.records import DTYPE_BYTES, Dtype


class Floats(BaseFormat):
    """Stored in any float dtype, and converted to `held_as` while it loads."""

    kind: Literal["floats"] = "floats"
    held_as: Dtype | Literal["int8"]

    @property
    def name(self) -> str:
        return self.held_as

    def planes(self, shape: Shape) -> dict[str, Plane]:
        return {"weight": Plane(shape, steps=(1,) * len(shape))}

    def held_bytes(self, shape: Shape) -> int:
        if self.held_as == "int8":
            rows, inputs = shape
            return rows * inputs + 4 * (rows + 2 * inputs)  # with scales for both axes
        return math.prod(shape) * DTYPE_BYTES[self.held_as]
