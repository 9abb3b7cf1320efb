"""The model families, by the `model_type` in config.json. Each maps onto the one decoder."""

from collections.abc import Callable

from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.families import chatglm, gpt, llama
from ftcoord.checkpoints.settings import Settings

FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "bloom": gpt.bloom,
    "chatglm": chatglm.chatglm,
    "glm": llama.glm,
    "glm4": llama.glm4,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "gptj": gpt.gptj,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "opt": gpt.opt,
    "phi3": llama.phi3,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
}

_TEXT_GENERATORS = ("Model", "ForCausalLM", "ForConditionalGeneration")


def architecture_of(config: Settings) -> Architecture:
    family = config.choice("model_type", FAMILIES)
    classes = config.get("architectures", list[str], [])
    if classes and not any(name.endswith(_TEXT_GENERATORS) for name in classes):
        raise config.refusal("architectures", "only models that generate text can be served")
    config.require("is_causal", True)
    return family(config)
