"""MXFP4 as gpt-oss stores it: floats of four bits, with a power of two for each 32."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ftcluster.formats.base import Arrays, BaseFormat, Plane, Shape
from ftcluster.formats.quantised import Quantised, Scheme, split_bits

# E2M1's values are doubled, which makes them integers, and so the scales are halved.
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = Scheme(bits=4, group=32, block=32, table=_DOUBLED_E2M1, scale_dtype="exponent")


def powers_of_two(exponents: NDArray[np.uint8]) -> NDArray[np.float32]:
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)


class Mxfp4(BaseFormat):
    kind: Literal["mxfp4"] = "mxfp4"

    @property
    def name(self) -> str:
        return "MXFP4"

    def planes(self, shape: Shape) -> dict[str, Plane]:
        return {"weight": Plane.of(shape, (1, 2)), "exponents": Plane.of(shape, (1, MXFP4.block))}

    def held_bytes(self, shape: Shape, share: Shape) -> int:
        return MXFP4.held_bytes(*share)

    def decode(self, planes: Arrays, share: Shape) -> Quantised:
        codes = split_bits(planes["weight"], 4, run=1)
        return Quantised(MXFP4, share[1], codes, powers_of_two(planes["exponents"]))
