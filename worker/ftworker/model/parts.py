"""Turns canonically named host tensors into the matrices and norms that a back end takes."""

from collections.abc import Callable

import torch
from torch import Tensor

from ftcluster.shards import Role, Shard, shards_for
from ftcluster.spec import ModelSpec
from ftops.ops import Matrix, Norm, Ops

ReadShard = Callable[[Shard], Tensor]


class Parts:
    """The parts of one role. A part that the model lacks is None."""

    def __init__(
        self, ops: Ops, spec: ModelSpec, names: list[str], role: Role, read: ReadShard
    ) -> None:
        self.ops, self.spec, self.role = ops, spec, role
        self.dtype: torch.dtype = getattr(torch, spec.dtype)
        self._shards = {shard.name: shard for shard in shards_for(spec, names, role)}
        self._read = read

    def has(self, part: str) -> bool:
        return f"{part}.weight" in self._shards

    def matrix(self, *parts: str, gated: bool = False, exact: bool = False) -> Matrix:
        """Stack parts into one matrix, so that they cost one pass over the input."""
        weights = [self._read(self._shards[f"{part}.weight"]) for part in parts]
        biases = [self._vector(f"{part}.bias") for part in parts]
        bias = None
        if any(b is not None for b in biases):
            filled = zip(weights, biases, strict=True)
            bias = torch.cat([torch.zeros(len(w)) if b is None else b for w, b in filled])
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        int8 = self.spec.quantization == "int8" and not exact
        return self.ops.pack(weight, bias, self.dtype, gated=gated, int8=int8)

    def optional_matrix(self, part: str) -> Matrix | None:
        """For the small matrices that only some models have, which are never quantised."""
        return self.matrix(part, exact=True) if self.has(part) else None

    def norm(self, part: str) -> Norm | None:
        weight, bias = self._vector(f"{part}.weight"), self._vector(f"{part}.bias")
        if weight is None:
            return None
        device = self.ops.device
        bias = None if bias is None else bias.to(device)
        return Norm(weight.to(device), bias, self.spec.norm_eps, self.spec.norm == "rms")

    def _vector(self, name: str) -> Tensor | None:
        shard = self._shards.get(name)
        return None if shard is None else self._read(shard).to(torch.float32, copy=True)
