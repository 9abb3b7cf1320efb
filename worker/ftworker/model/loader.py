"""Turns a role's weights into the matrices and norms that a back end takes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, overload

import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcluster import spec
from ftcluster.formats import ROUNDED, Floats
from ftcluster.shards import Role, Shard, shards_of, weights_for
from ftops.matrix import Dense, Matrix, Rows, Source, dequantise
from ftops.ops import Norm, Ops

ReadShard = Callable[[Shard], Tensor]


class Loader:
    """Its methods take the names of modules, such as "query", within its scope."""

    def __init__(self, ops: Ops, model: spec.ModelSpec, role: Role, read: ReadShard) -> None:
        self.ops, self.spec, self.role = ops, model, role
        self.dtype: torch.dtype = getattr(torch, model.dtype)
        self.working = ops.working_dtype(self.dtype)
        self._weights, self._read = weights_for(model, role), read
        self._scope = ""

    def within(self, scope: str) -> Loader:
        inner = copy.copy(self)
        inner._scope += f"{scope}."
        return inner

    def matrix(self, *modules: str, gated: bool = False) -> Matrix:
        """Stack projections into one matrix, so that they cost one pass over the input."""
        return self.pack(*map(self.rows, modules), gated=gated)

    def pack(self, *parts: Rows, gated: bool = False) -> Matrix:
        return self.ops.pack(parts, self.dtype, gated=gated)

    def rows(self, module: str) -> Rows:
        return Rows(self._source(self._weight(module)), self._bias(module))

    def floats(self, module: str) -> Tensor:
        """A vector or a matrix as float32 on the host, whatever its format."""
        source = self._source(self._weight(module))
        return source.values.float() if isinstance(source, Dense) else dequantise(source)

    @overload
    def norm(self, module: str, norm: spec.Norm) -> Norm: ...
    @overload
    def norm(self, module: str, norm: spec.Norm | None) -> Norm | None: ...

    def norm(self, module: str, norm: spec.Norm | None) -> Norm | None:
        if norm is None:
            return None
        weight = self.ops.constant(norm.gain * (norm.offset + self.floats(module)))
        bias = self._bias(module)
        bias = None if bias is None else self.ops.constant(norm.gain * bias)
        return Norm(weight, bias, norm.eps, norm.kind == "rms")

    def _weight(self, module: str) -> spec.Weight:
        return self._weights[f"{self._scope}{module}.weight"]

    def _bias(self, module: str) -> Tensor | None:
        weight = self._weights.get(f"{self._scope}{module}.bias")
        return self._planes(weight)["weight"].float() if weight else None

    def _source(self, weight: spec.Weight) -> Source:
        planes = self._planes(weight)
        if not isinstance(weight.format, Floats):
            arrays = {kind: _array(plane) for kind, plane in planes.items()}
            return weight.format.decode(arrays, weight.shape_on(self.role.ranks))
        if scheme := ROUNDED.get(weight.format.held_as):
            return self.ops.round_to(scheme, planes["weight"])
        return Dense(planes["weight"], getattr(torch, weight.format.held_as))

    def _planes(self, weight: spec.Weight) -> dict[str, Tensor]:
        return {kind: self._read(shard) for kind, shard in shards_of(weight, self.role).items()}


def _array(plane: Tensor) -> NDArray[Any]:
    return (plane.float() if plane.is_floating_point() else plane).numpy()
