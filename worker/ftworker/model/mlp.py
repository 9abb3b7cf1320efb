"""The MLP of `ftcluster.spec.DenseMlp`."""

import torch
from torch import Tensor

from ftcluster import spec
from ftworker.model.loader import Loader


class DenseMlp:
    def __init__(self, loader: Loader, mlp: spec.DenseMlp) -> None:
        self.ops, self.spec, self.working = loader.ops, mlp, loader.working
        self.up = loader.matrix("gate", "up", gated=True) if mlp.gated else loader.matrix("up")
        self.down = loader.matrix("down")

    def forward(self, x: Tensor, residual: Tensor | None, scale: float) -> Tensor:
        """mlp(x) + scale * residual."""
        hidden = self.ops.linear(x, self.up, self.working, self.spec.activation)
        return self.ops.linear(hidden, self.down, torch.float32, None, residual, scale)
