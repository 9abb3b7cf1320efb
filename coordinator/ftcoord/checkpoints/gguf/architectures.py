"""From a GGUF file's keys and tensor names to a ModelSpec.

All architectures spell their sizes and tensors alike, and a layer has the biases and norms for
which there are tensors. So a row here holds only what the file leaves unsaid.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcluster.errors import UserError
from ftcluster.records import Dtype
from ftcluster.spec import Activation, DenseMlp, Embedding, Head, LayerSpec, ModelSpec, Norm, Rotary
from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.families.common import alibi_slopes, attention, head_size_of
from ftcoord.checkpoints.families.rotary import read_rotary
from ftcoord.checkpoints.gguf.header import TensorInfo
from ftcoord.checkpoints.settings import Settings


class Row(NamedTuple):
    # The rotary pairs are neighbours or halves. Llama's Q and K are stored with their rows moved
    # so that the original's halves are neighbours.
    positions: Literal["neighbours", "halves", "learned", "alibi"]
    norm: Literal["layer", "rms"] = "rms"
    activation: Activation = "silu"
    gated: bool = True
    dtype: Dtype = "bfloat16"  # of a quantised file's KV cache: what the family was trained in


def _like_gpt(positions: Any, activation: Activation) -> Row:
    return Row(positions, "layer", activation, gated=False, dtype="float16")


ARCHITECTURES = {
    "bloom": _like_gpt("alibi", "gelu_tanh"),
    "chatglm": Row("neighbours"),
    "glm4": Row("neighbours"),
    "gpt2": _like_gpt("learned", "gelu_tanh"),
    "gptneox": _like_gpt("halves", "gelu"),
    "llama": Row("neighbours"),
    "phi3": Row("halves"),
    "qwen2": Row("halves"),
    "qwen3": Row("halves"),
}

_ENDS = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "embedding_norm": "token_embd_norm",
    "final_norm": "output_norm",
    "head": "output",
}
_LAYER = {
    "attention_norm": "attn_norm",
    "query key value": "attn_qkv",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "output": "attn_output",
    "attention_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "gate up": "ffn_up",
    "down": "ffn_down",
    "mlp_post_norm": "post_ffw_norm",
}
# Each divides the rotary frequencies: Llama 3's scaling, and longrope's up to its original length.
_DIVISORS = ("rope_freqs.weight", "rope_factors_short.weight")
ROTARY_TENSORS = (*_DIVISORS, "rope_factors_long.weight")

# An architecture's keys that would change the output, and the value at which each does nothing.
_UNSUPPORTED: dict[str, Any] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.rope_pattern": None,
    "attention.sliding_window_pattern": None,
    "expert_count": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "rope.dimension_sections": None,
}
_MOST_POSITIONS = 1 << 30

ReadVector = Callable[[str], NDArray[np.float32]]


def row_of(keys: Settings) -> Row:
    return keys.choice("general.architecture", ARCHITECTURES)


def architecture_of(
    keys: Settings, tensors: Mapping[str, TensorInfo], read: ReadVector
) -> Architecture:
    """The spec's dtype is the row's."""
    return _Mapping(keys, tensors, read).architecture()


class _Mapping:
    def __init__(self, keys: Settings, tensors: Mapping[str, TensorInfo], read: ReadVector) -> None:
        if keys.get("general.type", str, "model") != "model":
            raise keys.refusal(
                "general.type", "name a whole model, with any adapter merged into it"
            )
        if rotated := [key for key in keys.values if key.startswith("prism.hadamard.")]:
            raise keys.refusal(rotated[0], "files with rotated weights are not supported")
        self._row, self._tensors, self._read = row_of(keys), tensors, read
        self._keys = keys = keys.within(keys.get("general.architecture", str))
        for key, idle in _UNSUPPORTED.items():
            if keys.values.get(key, idle) != idle:
                raise keys.refusal(key, "that is not supported")

        self._hidden, self._heads = keys.size("embedding_length"), keys.size("attention.head_count")
        self._head_size = keys.optional("attention.key_length", int) or head_size_of(
            keys, self._hidden, self._heads
        )
        # The file's size bounds a tensor's. So this bounds the tables that are made from the sizes.
        if self._shape("blk.0.attn_output") != (self._hidden, self._heads * self._head_size):
            raise keys.refusal("attention.head_count", "that does not fit blk.0.attn_output.weight")
        is_rms = self._row.norm == "rms"
        eps = keys.number(f"attention.layer_norm_{'rms_' if is_rms else ''}epsilon")
        self._norm = Norm(kind=self._row.norm, eps=eps)

    def architecture(self) -> Architecture:
        keys, row = self._keys, self._row
        if (count := keys.size("block_count")) > len(self._tensors):
            raise keys.refusal("block_count", "the file has fewer tensors than that")
        rotary, positions = None, keys.size("context_length")
        if row.positions in ("neighbours", "halves"):
            rotary, positions = self._rotary()
        if not 1 < positions <= _MOST_POSITIONS:
            raise keys.refusal("context_length", f"the context must be 2 to {_MOST_POSITIONS}")
        spec = ModelSpec(
            vocab_size=self._shape("token_embd")[0],
            hidden_size=self._hidden,
            max_positions=positions,
            embedding=Embedding(
                positions=positions if row.positions == "learned" else 0,
                norm=self._norm_if("token_embd_norm"),
            ),
            layers=tuple(self._layer(f"blk.{index}", rotary) for index in range(count)),
            head=Head(norm=self._norm, bias="output.bias" in self._tensors),
            dtype=row.dtype,
        )
        return Architecture(spec, self._parts(spec))

    def _layer(self, scope: str, rotary: Rotary | None) -> LayerSpec:
        keys, row = self._keys, self._row

        def biased(*modules: str) -> bool:
            return any(f"{scope}.{module}.bias" in self._tensors for module in modules)

        if (window := keys.get("attention.sliding_window", int, 0)) not in range(_MOST_POSITIONS):
            raise keys.refusal("attention.sliding_window", "it is out of range")
        return LayerSpec(
            mixer=attention(
                keys,
                self._heads,
                self._head_size,
                kv_heads=keys.size("attention.head_count_kv", default=self._heads),
                window=window,
                rotary=rotary,
                alibi_slopes=alibi_slopes(self._heads) if row.positions == "alibi" else None,
                head_norm=self._norm_if(f"{scope}.attn_q_norm"),
                qkv_bias=biased("attn_q", "attn_qkv"),
                output_bias=biased("attn_output"),
            ),
            mlp=DenseMlp(
                size=self._shape(f"{scope}.ffn_down")[-1],
                activation=row.activation,
                gated=row.gated,
                bias=biased("ffn_down"),
            ),
            attention_norm=self._norm,
            mlp_norm=self._norm,
            attention_post_norm=self._norm_if(f"{scope}.post_attention_norm"),
            mlp_post_norm=self._norm_if(f"{scope}.post_ffw_norm"),
            residual="parallel" if keys.flag("use_parallel_residual", False) else "serial",
        )

    def _parts(self, spec: ModelSpec) -> dict[str, str]:
        weights = spec.weights()
        parts = {part: module for part, module in _ENDS.items() if f"{part}.weight" in weights}
        if not (self._has("output") or spec.head.bias):
            del parts["head"]
        for index in range(len(spec.layers)):
            scope = f"blk.{index}"
            unused = (
                {"query", "key", "value"} if self._has(f"{scope}.attn_qkv") else {"query key value"}
            )
            is_fused = self._row.gated and not self._has(f"{scope}.ffn_gate")
            unused |= {"gate", "up"} if is_fused else {"gate up"}
            for part, module in _LAYER.items():
                if part not in unused and f"layers.{index}.{part.split()[0]}.weight" in weights:
                    parts[f"layers.{index}.{part}"] = f"{scope}.{module}"
        return parts

    def _rotary(self) -> tuple[Rotary, int]:
        keys = self._keys
        channels = keys.size("rope.dimension_count", default=self._head_size)
        if channels % 2 or channels > self._head_size:
            raise keys.refusal("rope.dimension_count", "it must be even, and no larger than a head")
        rotary, positions = read_rotary(
            _rope_config(keys), channels, adjacent=self._row.positions == "neighbours"
        )
        frequencies = np.array(rotary.frequencies)
        for name in set(_DIVISORS) & self._tensors.keys():
            if self._tensors[name][:2] != ("F32", frequencies.shape):
                raise UserError(f"{keys.origin}: {name} must hold {len(frequencies)} F32 values")
            frequencies = frequencies / self._read(name)
        if not np.isfinite(frequencies).all():
            raise UserError(f"{keys.origin} has rotary settings that give no finite frequencies")
        if "rope_factors_short.weight" in self._tensors:
            positions = keys.size("rope.scaling.original_context_length")
        scale = rotary.scale * keys.number("rope.scaling.attn_factor", 1.0)
        return rotary.replace(frequencies=tuple(frequencies.tolist()), scale=scale), positions

    def _has(self, module: str) -> bool:
        return f"{module}.weight" in self._tensors

    def _norm_if(self, module: str) -> Norm | None:
        return self._norm if self._has(module) else None

    def _shape(self, module: str) -> tuple[int, ...]:
        if not self._has(module):
            raise UserError(f"{self._keys.origin} lacks the tensor {module}.weight; fetch it again")
        return self._tensors[f"{module}.weight"].shape


def _rope_config(keys: Settings) -> Settings:
    """The rotary keys, as config.json spells them."""
    kinds = {"none": "default", "linear": "linear", "yarn": "yarn", "longrope": "default"}
    factor = keys.optional("rope.scaling.factor", float) or keys.optional(
        "rope.scale_linear", float
    )
    kind = keys.choice("rope.scaling.type", kinds, "linear")
    values = {
        "max_position_embeddings": keys.size("context_length"),
        "rope_theta": keys.number("rope.freq_base", 10_000),
        "rope_type": kind if factor else "default",
        "factor": factor,
        "original_max_position_embeddings": keys.values.get("rope.scaling.original_context_length"),
        "beta_fast": keys.values.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": keys.values.get("rope.scaling.yarn_beta_slow"),
        "truncate": keys.values.get("rope.scaling.yarn_truncate"),
    }
    return Settings(values, keys.origin)
