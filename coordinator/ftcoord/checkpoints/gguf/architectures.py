"""The architectures of GGUF files.

All spell their sizes and tensors alike, and a layer has the parts for which there are tensors. So
a row here holds only what the file leaves unsaid.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ftcluster.records import Dtype
from ftcluster.spec import Activation


class Row(NamedTuple):
    # The rotary pairs are neighbours or halves. Llama's Q and K are stored with their rows moved
    # so that the original's halves are neighbours.
    positions: Literal["neighbours", "halves", "learned", "alibi"]
    norm: Literal["layer", "rms"] = "rms"
    activation: Activation = "silu"
    gated: bool = True
    dtype: Dtype = "bfloat16"  # of a quantised file's KV cache: what the family was trained in
    gemma: Literal[0, 3, 4] = 0  # its generation
    gated_attention: bool = False
    defaults: Mapping[str, Any] = {}  # for keys that a file may lack
    # Keys that only this architecture cannot follow, with the value at which each does nothing.
    unsupported: Mapping[str, Any] = {}


def _like_gpt(positions: Any, activation: Activation) -> Row:
    return Row(positions, "layer", activation, gated=False, dtype="float16")


_UNNORMALISED = {"expert_weights_norm": False}
_GEMMA = {"attention.sliding_window_pattern": 6, "rope.freq_base_swa": 10_000}
# Sections change nothing for text, but GLM's converter then reorders the rotary pairs.
_NO_SECTIONS = {"rope.dimension_sections": None}
_GRANITE = Row("neighbours", unsupported={"rope.scaling.finetuned": True})
_QWEN35 = Row("halves", gated_attention=True)

ARCHITECTURES = {
    "bloom": _like_gpt("alibi", "gelu_tanh"),
    "chatglm": Row("neighbours"),
    "deepseek2": Row(
        "neighbours", defaults=_UNNORMALISED, unsupported={"attention.temperature_scale": 0}
    ),
    "gemma3": Row("halves", activation="gelu_tanh", gemma=3, defaults=_GEMMA),
    "gemma4": Row(
        "halves", activation="gelu_tanh", gemma=4, defaults=_GEMMA | {"attention.scale": 1}
    ),
    "glm4": Row("neighbours", unsupported=_NO_SECTIONS),
    "glm4moe": Row("halves", defaults=_UNNORMALISED, unsupported=_NO_SECTIONS),
    "gpt-oss": Row(
        "halves",
        activation="clamped_silu",
        defaults={"attention.sliding_window_pattern": 2, "rope.scaling.yarn_truncate": False},
    ),
    "gpt2": _like_gpt("learned", "gelu_tanh"),
    "gptneox": _like_gpt("halves", "gelu"),
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "llama": Row("neighbours"),
    "mistral3": Row("neighbours"),
    "phi3": Row("halves"),
    "qwen2": Row("halves"),
    "qwen3": Row("halves"),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen3moe": Row("halves"),
}

# The same for all of them.
UNSUPPORTED: dict[str, Any] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.rope_pattern": None,
    "attn_logit_softcapping": 0,
    "pooling_type": 0,
}
