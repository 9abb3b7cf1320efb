"""The mixer of `ftcluster.spec.GatedDeltaNet`."""

import torch
from torch import Tensor

from ftcluster import spec
from ftops.ops import DeltaRule
from ftworker.model.batch import Context
from ftworker.model.loader import Loader
from ftworker.model.parts import Mixer


class GatedDeltaNet(Mixer):
    def __init__(self, loader: Loader, mixer: spec.GatedDeltaNet) -> None:
        self.ops, self.working = loader.ops, loader.working
        rank, ranks = loader.role.rank, loader.role.ranks
        self.state_size = mixer.state_bytes(ranks) // torch.float32.itemsize
        self.qkv = loader.matrix("query", "key", "value")
        self.gates = loader.matrix("beta", "alpha")
        taps = torch.cat([loader.floats(f"{name}_taps") for name in ("query", "key", "value")])
        rates = loader.floats("rates")
        self.rule = DeltaRule(
            taps=self.ops.constant(taps.T.contiguous()),
            rates=self.ops.constant(-rates.exp() if mixer.log_rates else rates),
            biases=self.ops.constant(loader.floats("alpha_bias")),
            key_heads=mixer.key_heads_on(ranks),
            key_size=mixer.key_size,
            group=1 if mixer.tiled else mixer.value_heads // mixer.key_heads,
            first=rank * len(rates) if mixer.tiled else 0,
        )
        self.norm = loader.norm("value_norm", mixer.norm)
        self.output_gate = loader.matrix("output_gate")
        self.output = loader.matrix("output")

    def forward(
        self, x: Tensor, residual: Tensor | None, scale: float, cache: Tensor, context: Context
    ) -> Tensor:
        ops = self.ops
        qkv, gates = (ops.linear(x, matrix, torch.float32) for matrix in (self.qkv, self.gates))
        mixed = context.keep(ops.delta_rule(qkv, gates, cache, context.paging, self.rule))
        normed = ops.norm(mixed, self.norm, torch.float32)
        gated = ops.linear(context.keep(x), self.output_gate, self.working, "silu", times=normed)
        return context.reduce(ops.linear(gated, self.output, torch.float32, None, residual, scale))
