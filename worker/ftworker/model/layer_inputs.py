"""`ftcluster.spec.LayerInputs`, and the `InputBranch` that takes one of them."""

import torch
from torch import Tensor

from ftcluster import spec
from ftworker.model.loader import Loader


class LayerInputs:
    def __init__(self, loader: Loader, inputs: spec.LayerInputs) -> None:
        self.ops, self.scale = loader.ops, inputs.scale
        self.table, self.source = loader.matrix("input_table"), loader.matrix("input_source")
        self.norm = loader.norm("input_norm", inputs.norm)

    def forward(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        projected = self.ops.linear(embedded, self.source, torch.float32)
        own = self.scale * self.ops.embed(self.table, tokens)
        return self.ops.norm(projected, self.norm, torch.float32, own)


class InputBranch:
    def __init__(self, loader: Loader, branch: spec.InputBranch) -> None:
        self.ops, self.spec, self.working = loader.ops, branch, loader.working
        self.gate, self.output = loader.matrix("input_gate"), loader.matrix("input_output")
        self.norm = loader.norm("input_post_norm", branch.norm)

    def forward(self, x: Tensor, own_input: Tensor) -> Tensor:
        ops = self.ops
        gated = ops.linear(x, self.gate, self.working, self.spec.activation, times=own_input)
        return ops.norm(ops.linear(gated, self.output, torch.float32), self.norm, torch.float32, x)
