"""Finds the compiled kernels."""

from functools import cache
from pathlib import Path

import tvm_ffi

import ftops
from ftcluster.errors import UserError


@cache
def load(name: str) -> tvm_ffi.Module:
    return tvm_ffi.load_module(find(name))


def find(name: str) -> Path:
    """libftops_<name>.so. An editable install spreads the package over two folders."""
    file = f"libftops_{name}.so"
    for folder in ftops.__path__:
        if (path := Path(folder, file)).exists():
            return path
    compiler = "nvcc" if name == "cuda" else "a C++ compiler"
    raise UserError(
        f"this install has no {name} kernels ({file}): "
        f"put {compiler} on the PATH and install ftcluster again"
    )
