"""One layer, for every model family. It computes through ops, so it can be taped."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ftcluster.spec import LayerSpec
from ftops.ops import Norm
from ftworker.model.attention import Attention
from ftworker.model.batch import Context
from ftworker.model.delta_net import GatedDeltaNet
from ftworker.model.experts import DenseAndExperts, Experts
from ftworker.model.latent_attention import LatentAttention
from ftworker.model.layer_inputs import InputBranch
from ftworker.model.loader import Loader
from ftworker.model.mlp import DenseMlp
from ftworker.model.parts import Mixer, Mlp

# By the `kind` of their spec.
_MIXERS: dict[str, Callable[..., Mixer]] = {
    "attention": Attention,
    "latent": LatentAttention,
    "delta": GatedDeltaNet,
}
_MLPS: dict[str, Callable[..., Mlp]] = {
    "dense": DenseMlp,
    "experts": Experts,
    "both": DenseAndExperts,
}

# A mixer or an MLP with its input. It adds a residual, times a scale, to its float32 result.
Branch = Callable[[Tensor | None, float], Tensor]


class Layer:
    def __init__(self, loader: Loader, layer: LayerSpec) -> None:
        self.ops, self.spec, self.working = loader.ops, layer, loader.working
        self.leads = loader.role.rank == 0
        self.attention_norm = loader.norm("attention_norm", layer.attention_norm)
        self.mixer = _MIXERS[layer.mixer.kind](loader, layer.mixer)
        self.attention_post_norm = loader.norm("attention_post_norm", layer.attention_post_norm)
        self.mlp_norm = loader.norm("mlp_norm", layer.mlp_norm)
        self.mlp = _MLPS[layer.mlp.kind](loader, layer.mlp)
        self.mlp_post_norm = loader.norm("mlp_post_norm", layer.mlp_post_norm)
        self.input_branch = InputBranch(loader, layer.input_branch) if layer.input_branch else None
        self.output_scale = None
        if layer.output_scale:
            self.output_scale = self.ops.constant(loader.floats("output_scale"))

    def forward(
        self, x: Tensor, own_input: Tensor | None, cache: Tensor, context: Context
    ) -> Tensor:
        normed, residual = self._fork(x, self.attention_norm)
        mixer = partial(self.mixer.forward, normed, cache=cache, context=context)
        mixed = self._join(mixer, self.attention_post_norm, context.keep(residual))

        if self.spec.residual != "parallel":
            normed, residual = self._fork(mixed, self.mlp_norm)
        elif self.mlp_norm:
            normed, residual = self.ops.norm(context.keep(x), self.mlp_norm, self.working), mixed
        else:
            normed, residual = context.keep(normed), mixed
        mlp = partial(self.mlp.forward, normed, context=context)
        x = self._join(mlp, self.mlp_post_norm, residual)

        if self.input_branch and own_input is not None:
            x = self.input_branch.forward(x, context.keep(own_input))
        return x if self.output_scale is None else self.ops.scale_rows(x, self.output_scale)

    def _fork(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """A branch's input, and the residual to which its output is added."""
        if norm is None:
            return x, x
        if self.spec.residual == "normalised":
            normed = self.ops.norm(x, norm, torch.float32)
            return normed, normed
        return self.ops.norm(x, norm, self.working), x

    def _join(self, branch: Branch, post_norm: Norm | None, residual: Tensor) -> Tensor:
        """Run a branch, and add its output to the residual stream."""
        if post_norm:
            return self.ops.norm(branch(None, 1.0), post_norm, torch.float32, residual)
        once = residual if self.leads else None  # the ranks' results are summed
        return branch(once, self.spec.residual_scale)
