"""The formats that a weight can have."""

from ftcluster.formats.base import Plane, Shape
from ftcluster.formats.floats import Floats

Format = Floats

__all__ = ["Floats", "Format", "Plane", "Shape"]
