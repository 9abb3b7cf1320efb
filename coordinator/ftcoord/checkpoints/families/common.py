"""Readings of a config that several families share."""

from collections.abc import Iterable
from typing import Any

from ftcluster.errors import UserError
from ftcluster.records import DTYPE_BYTES, Dtype
from ftcluster.spec import Activation, Attention, LayerSpec, ModelSpec
from ftcoord.checkpoints.settings import Settings

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def make_spec(config: Settings, layers: Iterable[LayerSpec], **fields: Any) -> ModelSpec:
    fields["vocab_size"] = fields.get("vocab_size") or config.size("vocab_size")
    return ModelSpec(layers=tuple(layers), dtype=declared_dtype(config) or "bfloat16", **fields)


def attention(config: Settings, heads: int, head_size: int, **fields: Any) -> Attention:
    """The usual attention, except where `fields` say otherwise."""
    usual = {"kv_heads": heads, "scale": head_size**-0.5}
    mixer = Attention(heads=heads, head_size=head_size, **usual | fields)
    if heads % mixer.kv_heads:
        raise UserError(f"{config.origin}: {heads} heads cannot share {mixer.kv_heads} KV heads")
    return mixer


def head_size_of(config: Settings, hidden_size: int, heads: int) -> int:
    if hidden_size % heads:
        raise UserError(f"{config.origin}: {heads} heads do not divide a width of {hidden_size}")
    return hidden_size // heads


def declared_dtype(config: Settings) -> Dtype | None:
    name = config.values.get("dtype") or config.values.get("torch_dtype")
    return next((dtype for dtype in DTYPE_BYTES if dtype == name), None)


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for a power of two of the heads, and values between its for the rest."""
    power = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return tuple(2 ** (-4 * step / power) for step in steps)
