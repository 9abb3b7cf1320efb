"""A byte for each weight, FP8 or int8, times a scale for the tensor, a row, or a tile of them."""

from typing import Literal

import numpy as np

from ftcluster.formats.base import Arrays, BaseFormat, Plane, Shape
from ftcluster.formats.quantised import Quantised, Scheme, block_for
from ftcluster.records import Dtype


class ScaledBytes(BaseFormat):
    kind: Literal["scaled"] = "scaled"
    values: Literal["FP8", "int8"]  # FP8 is E4M3
    tile: tuple[int, int]  # the rows and the inputs that share a scale, with 0 for all
    scale_dtype: Dtype = "float32"

    @property
    def name(self) -> str:
        return self.values

    def planes(self, shape: Shape) -> dict[str, Plane]:
        return {"weight": Plane.of(shape, (1, 1)), "scales": Plane.of(shape, self.tile)}

    def held_bytes(self, shape: Shape, share: Shape) -> int:
        return self._scheme().held_bytes(*share)

    def decode(self, planes: Arrays, share: Shape) -> Quantised:
        (rows, inputs), (height, width), scheme = share, self.tile, self._scheme()
        tile_rows = np.arange(rows) // (height or rows)
        tile_columns = np.arange(0, inputs, scheme.block) // (width or inputs)
        scales = planes["scales"][np.ix_(tile_rows, tile_columns)]
        codes = planes["weight"]
        if not scheme.is_float:
            codes = codes ^ np.uint8(128)  # from two's complement
        return Quantised(scheme, inputs, codes, scales)

    def _scheme(self) -> Scheme:
        block, is_float = block_for(self.tile[1]), self.values == "FP8"
        return Scheme(
            bits=8,
            zero=0 if is_float else 128,
            is_float=is_float,
            group=block,
            block=block,
            scale_dtype=self.scale_dtype,
        )
