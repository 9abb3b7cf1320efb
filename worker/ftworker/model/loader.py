"""Turns a role's weights into the matrices and norms that a back end takes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcluster import spec
from ftcluster.formats import Floats
from ftcluster.shards import Role, Shard, shards_of, weights_for
from ftops.matrix import Dense, Matrix, Source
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
        weights = [self._weights[f"{self._scope}{module}.weight"] for module in modules]
        biases = [bias for module in modules if (bias := self._bias(module)) is not None]
        bias = torch.cat(biases) if biases else None  # all have one, or none has
        return self.ops.pack(list(map(self._source, weights)), bias, self.dtype, gated=gated)

    def norm(self, module: str, norm: spec.Norm | None) -> Norm | None:
        if norm is None:
            return None
        weight = self._vector(self._weights[f"{self._scope}{module}.weight"])
        bias = self._bias(module)
        bias = None if bias is None else self.ops.constant(bias)
        return Norm(self.ops.constant(weight), bias, norm.eps, norm.kind == "rms")

    def _bias(self, module: str) -> Tensor | None:
        weight = self._weights.get(f"{self._scope}{module}.bias")
        return self._vector(weight) if weight else None

    def _vector(self, weight: spec.Weight) -> Tensor:
        return self._planes(weight)["weight"].float()

    def _source(self, weight: spec.Weight) -> Source:
        planes = self._planes(weight)
        if not isinstance(weight.format, Floats):
            arrays = {kind: _array(plane) for kind, plane in planes.items()}
            return weight.format.decode(arrays, weight.shape_on(self.role.ranks))
        if weight.format.held_as == "int4":
            return self.ops.round_to_int4(planes["weight"])
        return Dense(planes["weight"], getattr(torch, weight.format.held_as))

    def _planes(self, weight: spec.Weight) -> dict[str, Tensor]:
        return {kind: self._read(shard) for kind, shard in shards_of(weight, self.role).items()}


def _array(plane: Tensor) -> NDArray[Any]:
    return (plane.float() if plane.is_floating_point() else plane).numpy()
