"""The MLPs of `ftcluster.spec.Experts` and `DenseAndExperts`."""

import torch
from torch import Tensor

from ftcluster import spec
from ftops.matrix import Rows
from ftops.ops import Mixture, Routing
from ftworker.model.batch import Context
from ftworker.model.loader import Loader
from ftworker.model.mlp import DenseMlp
from ftworker.model.parts import Mlp


class Experts(Mlp):
    def __init__(self, loader: Loader, mlp: spec.Experts) -> None:
        def gate_and_up(expert: Loader) -> list[Rows]:
            if mlp.interleaved:
                return expert.rows("gate_up").unweave(1, 1)
            return [expert.rows("gate"), expert.rows("up")]

        self.ops = ops = loader.ops
        experts = [loader.within(f"experts.{number}") for number in range(mlp.count)]
        self.router = loader.matrix("router")
        self.mixture = Mixture(
            routing=_routing(loader, mlp),
            up=ops.pack_stack(map(gate_and_up, experts), loader.dtype, gated=True),
            down=ops.pack_stack(([expert.rows("down")] for expert in experts), loader.dtype),
            activation=mlp.activation,
        )
        self.shared = DenseMlp(loader.within("shared"), mlp.shared) if mlp.shared else None
        self.shared_gate = loader.matrix("shared_gate") if mlp.shared_gate else None

    def forward(self, x: Tensor, residual: Tensor | None, scale: float, context: Context) -> Tensor:
        ops = self.ops
        y = ops.experts(x, ops.linear(x, self.router, torch.float32), self.mixture, residual, scale)
        if self.shared:
            hidden = self.shared.hidden(x)
            if self.shared_gate:
                gate = ops.linear(x, self.shared_gate, torch.float32, "sigmoid")
                hidden = ops.scale_rows(hidden, gate)
            y = ops.linear(hidden, self.shared.down, torch.float32, None, y)
        return context.reduce(y)


class DenseAndExperts(Mlp):
    def __init__(self, loader: Loader, mlp: spec.DenseAndExperts) -> None:
        self.ops, self.working = loader.ops, loader.working
        self.dense, self.experts = DenseMlp(loader, mlp.dense), Experts(loader, mlp.experts)
        self.dense_norm = loader.norm("dense_norm", mlp.norm)
        self.dense_post_norm = loader.norm("dense_post_norm", mlp.norm)
        self.experts_norm = loader.norm("experts_norm", mlp.norm)
        self.experts_post_norm = loader.norm("experts_post_norm", mlp.norm)
        self.router_norm = loader.norm("router_norm", mlp.router_norm)

    def forward(self, x: Tensor, residual: Tensor | None, scale: float, context: Context) -> Tensor:
        assert residual is None, "the layer's post norm adds it"
        ops, experts, floats = self.ops, self.experts, torch.float32
        dense = self.dense.forward(ops.norm(x, self.dense_norm, self.working), None, 1.0, context)
        logits = ops.linear(ops.norm(x, self.router_norm, floats), experts.router, floats)
        routed = ops.experts(ops.norm(x, self.experts_norm, self.working), logits, experts.mixture)
        dense = ops.norm(dense, self.dense_post_norm, floats)
        return ops.norm(context.reduce(routed), self.experts_post_norm, floats, dense)


def _routing(loader: Loader, mlp: spec.Experts) -> Routing:
    router, constant = mlp.router, loader.ops.constant
    scales = loader.floats("expert_scales") if router.expert_scales else torch.ones(mlp.count)
    return Routing(
        active=router.active,
        sigmoid=router.scores == "sigmoid",
        renormalise=router.renormalise,
        groups=router.groups,
        kept_groups=router.kept_groups,
        bias=constant(loader.floats("selection_bias")) if router.selection_bias else None,
        scales=constant(router.scale * scales),
    )
