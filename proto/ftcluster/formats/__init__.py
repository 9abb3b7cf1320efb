"""The formats that a weight can have.

A format says which tensors make up a weight in a checkpoint, and turns them, with no rounding,
into the one form that the kernels know: a `Quantised`. So a new format needs no new kernel.
"""

from typing import Annotated

from pydantic import Field

from ftcluster.formats.base import Plane, Shape
from ftcluster.formats.floats import ROUNDED, Floats, HeldAs
from ftcluster.formats.gguf import GgufBlocks
from ftcluster.formats.mxfp4 import Mxfp4
from ftcluster.formats.packed import PackedIntegers
from ftcluster.formats.quantised import Quantised, Scheme
from ftcluster.formats.scaled import ScaledBytes

Format = Annotated[
    Floats | GgufBlocks | Mxfp4 | PackedIntegers | ScaledBytes, Field(discriminator="kind")
]

__all__ = [
    "ROUNDED",
    "Floats",
    "Format",
    "GgufBlocks",
    "HeldAs",
    "Mxfp4",
    "PackedIntegers",
    "Plane",
    "Quantised",
    "ScaledBytes",
    "Scheme",
    "Shape",
]
