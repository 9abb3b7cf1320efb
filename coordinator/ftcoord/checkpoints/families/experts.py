"""What the mixtures of experts share: the checks of their sizes, and their usual names."""

from typing import Any

from ftcluster.errors import UserError
from ftcluster.spec import Activation, Experts, Router
from ftcluster.spec.experts import MOST_EXPERTS
from ftcoord.checkpoints.families.common import ACTIVATIONS
from ftcoord.checkpoints.families.llama_parts import NAMES
from ftcoord.checkpoints.settings import Settings

_MOST_IN_ALL = 1 << 16  # of a model's layers

ROUTER = {"router": "mlp.gate", "selection_bias": "mlp.gate.e_score_correction_bias"}
# As published, and as transformers holds them in memory and may save them.
SEPARATE = {f"experts.*.{part}": f"mlp.experts.*.{part}_proj" for part in ("gate", "up", "down")}
STACKED = {
    "experts.*.gate up": "mlp.experts.gate_up_proj[*]",
    "experts.*.down": "mlp.experts.down_proj[*]",
}
USUAL, USUAL_STACKED = NAMES | ROUTER | SEPARATE, NAMES | ROUTER | STACKED


def shared_names(module: str) -> dict[str, str]:
    return {f"shared.{part}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def mixture(
    config: Settings,
    *,
    layers: int,
    count: int,
    size: int,
    activation: Activation,
    router: Router,
    **fields: Any,
) -> Experts:
    """Unless its sizes contradict each other, or are past the limits."""
    if count > MOST_EXPERTS or count * layers > _MOST_IN_ALL:
        raise UserError(
            f"{config.origin}: a model may have {MOST_EXPERTS} experts in a layer and "
            f"{_MOST_IN_ALL} in all, not {count} in each of {layers} layers"
        )
    group, rest = divmod(count, router.groups)
    if rest or router.kept_groups > router.groups or router.active > group * router.kept_groups:
        raise UserError(
            f"{config.origin}: a token cannot take {router.active} of {count} experts from "
            f"{router.kept_groups} of {router.groups} groups"
        )
    return Experts(count=count, size=size, activation=activation, router=router, **fields)


def read_experts(config: Settings, size: int, router: dict[str, Any], **fields: Any) -> Experts:
    return mixture(
        config,
        layers=config.size("num_hidden_layers"),
        count=config.size("num_local_experts", "num_experts", "n_routed_experts"),
        size=size,
        router=Router(active=config.size("num_experts_per_tok", "top_k_experts"), **router),
        **{"activation": config.choice("hidden_act", ACTIVATIONS, "silu")} | fields,
    )
