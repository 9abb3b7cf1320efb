"""One layer, for every model family. It computes through ops, so it can be taped."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ftcluster.spec import LayerSpec
from ftops.ops import Norm
from ftworker.model.attention import Attention
from ftworker.model.batch import Context, Reduce
from ftworker.model.loader import Loader
from ftworker.model.mlp import DenseMlp

# A mixer or an MLP with its input. It adds a residual, times a scale, to its float32 result.
Branch = Callable[[Tensor | None, float], Tensor]


class Layer:
    def __init__(self, loader: Loader, layer: LayerSpec) -> None:
        self.ops, self.spec, self.working = loader.ops, layer, loader.working
        self.leads = loader.role.rank == 0
        self.attention_norm = loader.norm("attention_norm", layer.attention_norm)
        self.mixer = Attention(loader, layer.mixer)
        self.attention_post_norm = loader.norm("attention_post_norm", layer.attention_post_norm)
        self.mlp_norm = loader.norm("mlp_norm", layer.mlp_norm)
        self.mlp = DenseMlp(loader, layer.mlp)
        self.mlp_post_norm = loader.norm("mlp_post_norm", layer.mlp_post_norm)

    def forward(self, x: Tensor, cache: Tensor, context: Context) -> Tensor:
        normed, residual = self._fork(x, self.attention_norm)
        mixer = partial(self.mixer.forward, normed, cache=cache, context=context)
        mixed = self._join(mixer, self.attention_post_norm, context.keep(residual), context.reduce)

        if self.spec.residual != "parallel":
            normed, residual = self._fork(mixed, self.mlp_norm)
        elif self.mlp_norm:
            normed, residual = self.ops.norm(context.keep(x), self.mlp_norm, self.working), mixed
        else:
            normed, residual = context.keep(normed), mixed
        mlp = partial(self.mlp.forward, normed)
        return self._join(mlp, self.mlp_post_norm, residual, context.reduce)

    def _fork(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """A branch's input, and the residual to which its output is added."""
        if norm is None:
            return x, x
        if self.spec.residual == "normalised":
            normed = self.ops.norm(x, norm, torch.float32)
            return normed, normed
        return self.ops.norm(x, norm, self.working), x

    def _join(
        self, branch: Branch, post_norm: Norm | None, residual: Tensor, reduce: Reduce
    ) -> Tensor:
        """Run a branch, and add its output to the residual stream."""
        if post_norm:
            return self.ops.norm(reduce(branch(None, 1.0)), post_norm, torch.float32, residual)
        once = residual if self.leads else None  # the ranks' results are summed
        return reduce(branch(once, self.spec.residual_scale))
