"""Weights that a checkpoint stores as plain numbers."""

import math
from typing import Literal

from ftcluster.formats.base import BaseFormat, Plane, Shape
from ftcluster.formats.quantised import Scheme
from ftcluster.records import DTYPE_BYTES, Dtype

HeldAs = Dtype | Literal["int8", "int5", "int4"]

# What weights are rounded to below a byte. The scales and minimums add 0.625 bits to each.
_INT4 = Scheme(
    bits=4, group=32, block=256, scale_dtype="bfloat16", factors=True, minimums=True, offsets=True
)
ROUNDED = {"int4": _INT4, "int5": _INT4.replace(bits=5)}


class Floats(BaseFormat):
    """Stored in any float dtype, and converted to `held_as` while it loads."""

    kind: Literal["floats"] = "floats"
    held_as: HeldAs

    @property
    def name(self) -> str:
        return self.held_as

    def planes(self, shape: Shape) -> dict[str, Plane]:
        return {"weight": Plane(shape, steps=(1,) * len(shape))}

    def held_bytes(self, shape: Shape, share: Shape) -> int:
        if self.held_as == "int4" or self.held_as == "int5":
            return ROUNDED[self.held_as].held_bytes(*share)
        if self.held_as == "int8":
            rows, inputs = share
            return rows * inputs + 4 * (rows + 2 * inputs)  # with scales for both axes
        return math.prod(share) * DTYPE_BYTES[self.held_as]
