"""The MLP of `ftcluster.spec.DenseMlp`."""

import torch
from torch import Tensor

from ftcluster import spec
from ftworker.model.batch import Context
from ftworker.model.loader import Loader
from ftworker.model.parts import Mlp


class DenseMlp(Mlp):
    def __init__(self, loader: Loader, mlp: spec.DenseMlp) -> None:
        self.ops, self.spec, self.working = loader.ops, mlp, loader.working
        self.up = loader.matrix("gate", "up", gated=True) if mlp.gated else loader.matrix("up")
        self.down = loader.matrix("down")

    def forward(self, x: Tensor, residual: Tensor | None, scale: float, context: Context) -> Tensor:
        y = self.ops.linear(self.hidden(x), self.down, torch.float32, None, residual, scale)
        return context.reduce(y)

    def hidden(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.up, self.working, self.spec.activation)
