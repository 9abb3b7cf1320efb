"""The model families, by the `model_type` in config.json. Each maps onto the one decoder."""

from collections.abc import Callable
from typing import NamedTuple

from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.families import (
    chatglm,
    deepseek,
    gemma,
    gpt,
    granite,
    llama,
    mixtures,
    qwen3_5,
)
from ftcoord.checkpoints.families.common import declared_dtype
from ftcoord.checkpoints.settings import Settings

FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "bloom": gpt.bloom,
    "chatglm": chatglm.chatglm,
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified_text": gemma.gemma4_unified,
    "glm": llama.glm,
    "glm4": llama.glm4,
    "glm4_moe": deepseek.glm4_moe,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "gpt_oss": mixtures.gpt_oss,
    "gptj": gpt.gptj,
    "granite": granite.granite,
    "granitemoe": granite.granitemoe,
    "llama": llama.llama,
    "ministral3": llama.ministral3,
    "mistral": llama.mistral,
    "mixtral": mixtures.mixtral,
    "opt": gpt.opt,
    "phi3": llama.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_moe": mixtures.qwen3_moe,
}


class Wrapper(NamedTuple):
    """A model with further towers, whose language model is described in `text_config`."""

    family: str  # unless that names one
    tied: bool  # unless the config says otherwise


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", tied=True),
    "gemma4": Wrapper("gemma4_text", tied=True),
    "gemma4_unified": Wrapper("gemma4_unified_text", tied=True),
    "mistral3": Wrapper("mistral", tied=True),
    "qwen3_5": Wrapper("qwen3_5_text", tied=False),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", tied=False),
}

_TEXT_GENERATORS = ("Model", "ForCausalLM", "ForConditionalGeneration")


def text_config(config: Settings) -> Settings:
    """That of the language model, with what a wrapper says of the whole."""
    wrapper = config.choice("model_type", dict.fromkeys(sorted(FAMILIES | WRAPPERS)) | WRAPPERS)
    if wrapper is None:
        return config
    text = config.section("text_config").over({"model_type": wrapper.family})
    quantised = config if "quantization_config" in config else text
    return text.updated(
        {
            "quantization_config": quantised.values.get("quantization_config"),
            "dtype": declared_dtype(config) or declared_dtype(text),
            "eos_token_id": [*config.ids("eos_token_id"), *text.ids("eos_token_id")],
            "tie_word_embeddings": config.flag("tie_word_embeddings", wrapper.tied)
            or text.flag("tie_word_embeddings", False),
        }
    )


def architecture_of(config: Settings) -> Architecture:
    text = text_config(config)
    classes = config.get("architectures", list[str], [])
    if classes and not any(name.endswith(_TEXT_GENERATORS) for name in classes):
        raise config.refusal("architectures", "only models that generate text can be served")
    text.require("is_causal", True)
    return text.choice("model_type", FAMILIES)(text)
