"""Readings of a config that several families share."""

from typing import Any

from ftcluster.errors import UserError
from ftcluster.spec import DTYPE_BYTES, Activation, Dtype, ModelSpec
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


def make_spec(config: Settings, *, layers: int, heads: int, **fields: Any) -> ModelSpec:
    """A spec whose attention is the usual one, except where `fields` say otherwise."""
    head_size = fields.get("head_size") or head_size_of(config, fields["hidden_size"], heads)
    usual = {
        "vocab_size": fields.get("vocab_size") or config.size("vocab_size"),
        "dtype": declared_dtype(config) or "float32",
        "kv_heads": heads,
        "head_size": head_size,
        "attention_scales": (head_size**-0.5,) * layers,
        "windows": (0,) * layers,
    }
    spec = ModelSpec(layers=layers, heads=heads, **usual | fields)
    if heads % spec.kv_heads:
        raise UserError(f"{config.origin}: {heads} heads cannot share {spec.kv_heads} KV heads")
    return spec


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
