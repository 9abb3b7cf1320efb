"""A mixture of experts: gated MLPs, of which a router chooses a few for each token."""

from collections.abc import Iterator
from typing import Literal

from ftcluster.records import Frozen
from ftcluster.spec.mlp import Activation, DenseMlp
from ftcluster.spec.weights import Norm, Split, Weight, norm_weights, projection, within

MOST_EXPERTS = 1024  # a block of threads has one for each


class Router(Frozen):
    """`ftops.ops.Routing` says how it chooses."""

    active: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0  # of every expert's result
    expert_scales: bool = False  # each expert has a further one
    bias: bool = False  # of the logits
    selection_bias: bool = False

    def weights(self, experts: int, hidden: int) -> Iterator[Weight]:
        yield Weight("router.weight", (experts, hidden), fewest_bits=32)
        vectors = {
            "router.bias": self.bias,
            "selection_bias.weight": self.selection_bias,
            "expert_scales.weight": self.expert_scales,
        }
        yield from (Weight(name, (experts,)) for name, present in vectors.items() if present)


class Experts(Frozen):
    kind: Literal["experts"] = "experts"
    count: int
    size: int  # inside one expert
    activation: Activation
    router: Router
    bias: bool = False
    interleaved: bool = False  # the rows of an expert's gate and up alternate in one weight
    shared: DenseMlp | None = None  # which every token passes as well
    shared_gate: bool = False  # its result is scaled by a sigmoid

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield from self.router.weights(self.count, hidden)
        use = self.router.active / self.count
        one = [weight._replace(use=use) for weight in self._expert_weights(hidden)]
        for expert in range(self.count):
            yield from within(f"experts.{expert}", one)
        if self.shared:
            yield from within("shared", self.shared.weights(hidden))
        if self.shared_gate:
            yield Weight("shared_gate.weight", (1, hidden), fewest_bits=32)

    @property
    def divided(self) -> dict[str, int]:
        return {f"experts of {self.size}": self.size} | (self.shared.divided if self.shared else {})

    def _expert_weights(self, hidden: int) -> Iterator[Weight]:
        rows = (
            {"gate_up": 2 * self.size} if self.interleaved else {"gate": self.size, "up": self.size}
        )
        for name, size in rows.items():
            yield from projection(name, (size, hidden), Split.OUTPUTS, bias=self.bias)
        yield from projection("down", (hidden, self.size), Split.INPUTS, bias=self.bias)


class DenseAndExperts(Frozen):
    """Gemma 4's: the sum of the two, each between norms of its own. The router has one too.

    Its layer has no `mlp_norm`, and has an `mlp_post_norm`.
    """

    kind: Literal["both"] = "both"
    dense: DenseMlp
    experts: Experts
    norm: Norm
    router_norm: Norm

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield from self.dense.weights(hidden)
        yield from self.experts.weights(hidden)
        for name in ("dense", "dense_post", "experts", "experts_post", "router"):
            yield from norm_weights(f"{name}_norm", self.norm, hidden)

    @property
    def divided(self) -> dict[str, int]:
        return self.dense.divided | self.experts.divided
