"""The mixer of `ftcluster.spec.Attention`."""

import torch
from torch import Tensor

from ftcluster import spec
from ftops.ops import HeadNorms, Norm, Scoring
from ftworker.model.batch import Context
from ftworker.model.loader import Loader
from ftworker.model.parts import Mixer


class Attention(Mixer):
    def __init__(self, loader: Loader, mixer: spec.Attention) -> None:
        self.ops, self.spec, self.working = loader.ops, mixer, loader.working
        query, self.gate = loader.rows("query"), None
        if mixer.gated:
            query, gate = query.unweave(mixer.head_size, mixer.head_size)
            self.gate = loader.pack(gate)
        self.norms = HeadNorms(loader.norm("query_norm", mixer.head_norm))
        if mixer.cache_of is None:
            self.cache_shape = mixer.cache_shape(loader.role.ranks)
            self.qkv = loader.pack(query, loader.rows("key"), loader.rows("value"))
            key_norm = loader.norm("key_norm", mixer.head_norm)
            self.norms = self.norms._replace(key=key_norm, value=self._value_norm())
        else:
            self.qkv = loader.pack(query)
        self.output = loader.matrix("output")
        self.scoring = self._scoring(loader)

    def forward(
        self, x: Tensor, residual: Tensor | None, scale: float, cache: Tensor, context: Context
    ) -> Tensor:
        ops, rotary = self.ops, self.spec.rotary
        qkv = ops.linear(x, self.qkv, self.working)
        rotation = context.rotations[rotary] if rotary else None
        slots = context.paging.slots if self.cache_shape else None
        query = ops.rotate_and_store(qkv, cache, slots, rotation, self.norms)
        mixed = ops.attend(context.keep(query), cache, context.kept_paging, self.scoring)
        if self.gate:
            mixed = ops.linear(context.keep(x), self.gate, self.working, "sigmoid", times=mixed)
        return context.reduce(ops.linear(mixed, self.output, torch.float32, None, residual, scale))

    def _value_norm(self) -> Norm | None:
        if not self.spec.value_norm:
            return None
        ones = self.ops.constant(torch.ones(self.spec.head_size))
        return Norm(ones, None, self.spec.value_norm.eps, rms=True)

    def _scoring(self, loader: Loader) -> Scoring:
        mixer, role = self.spec, loader.role
        scoring = Scoring(mixer.scale, mixer.window)
        if mixer.alibi_slopes:
            slopes = torch.tensor(mixer.alibi_slopes).chunk(role.ranks)[role.rank]
            scoring = scoring._replace(slopes=self.ops.constant(slopes))
        if mixer.sinks:
            scoring = scoring._replace(sinks=self.ops.constant(loader.floats("sinks")))
        if mixer.growth:
            scoring = scoring._replace(growth=mixer.growth.rate, period=mixer.growth.period)
        return scoring
