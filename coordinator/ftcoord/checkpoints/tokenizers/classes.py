"""Which of transformers' classes loads a tokenizer.json, and what the usual ones make of it.

Most classes keep only the file's vocabulary and merges, and bring their own way of splitting text.
The tests hold every row here against the installed transformers.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers.splitting import SPLITTINGS

GENERIC = "TokenizersBackend"
_GPT2, _NEOX, _LLAMA = "GPT2Tokenizer", "GPTNeoXTokenizer", "LlamaTokenizer"
_QWEN2, _GEMMA = "Qwen2Tokenizer", "GemmaTokenizer"
_QWEN35 = "Qwen3_5Tokenizer"

# The class that transformers registers for a model_type, if any. It loads all other types itself.
REGISTERED: Mapping[str, str | None] = {
    **dict.fromkeys(["", "bloom", "chatglm", "llama", "smollm3", "gpt_oss"], None),
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "gemma4", "gemma4_text"], None),
    **dict.fromkeys(["glm", "glm4", "glm4_moe", "granite", "granitemoe", "phi3"], GENERIC),
    **dict.fromkeys(["ministral", "ministral3", "mistral", "mistral3", "mixtral"], GENERIC),
    **dict.fromkeys(["gpt2", "gptj", "opt"], _GPT2),
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"], _QWEN2),
    **dict.fromkeys(["gemma", "gemma2", "gemma3", "gemma3_text"], _GEMMA),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _QWEN35),
    "gpt_neox": _NEOX,
}
# Whose registered class counts, whatever the checkpoint declares.
_OVERRULING = ("qwen2", "qwen3_5", "qwen3_5_moe")
_ALSO_GENERIC = ("PreTrainedTokenizer", "BloomTokenizer")

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class TokenizerClass(NamedTuple):
    # Sets up a tokenizer that has only its BPE model. None uses the file as it stands.
    build: Callable[[Tokenizer, Settings], None] | None = None
    defaults: Mapping[str, str | None] = {}  # special tokens, where the config names none
    frames: bool = True  # it keeps what the file puts around a text, such as BOS
    resets_special: bool = False  # named tokens lose flags such as rstrip


def class_of(config: Settings, model: Settings, text: str) -> TokenizerClass | None:
    """AutoTokenizer's choice for the tokenizer.json `text`, or None if only it can tell."""
    declared = config.get("tokenizer_class", str, "") or model.get("tokenizer_class", str, "")
    declared = declared.removesuffix("Fast")
    if code := code_classes(config):  # which is not to be run
        is_own = any(name.removesuffix("Fast").endswith(f".{declared}") for name in code)
        return CLASSES.get(declared, CLASSES[GENERIC] if is_own else None)
    if (model_type := model.get("model_type", str, "")) not in REGISTERED or "model_name" in model:
        return None
    registered = REGISTERED[model_type]
    if not declared or registered == GENERIC or model_type in _OVERRULING:
        return CLASSES[registered or GENERIC]
    if declared in _ALSO_GENERIC or (declared == _LLAMA and '"ByteLevel"' in text):
        return CLASSES[GENERIC]
    return CLASSES.get(declared)


def code_classes(config: Settings) -> list[str]:
    """The classes in the checkpoint's own code that tokenizer_config.json names."""
    named = config.values.get("auto_map") or []
    if isinstance(named, dict):
        named = named.get("AutoTokenizer") or []
    return [name for name in named if name]


def _gpt2(backend: Tokenizer, config: Settings) -> None:
    adds_space = config.flag("add_prefix_space", False)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    backend.decoder = decoders.ByteLevel()


def _neox(backend: Tokenizer, config: Settings) -> None:
    _gpt2(backend, config)
    backend.normalizer = normalizers.NFC()


def _qwen(splitting: str, backend: Tokenizer, config: Settings) -> None:
    adds_space = config.flag("add_prefix_space", False)
    words = pre_tokenizers.Split(Regex(*SPLITTINGS[splitting].patterns), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    backend.decoder = decoders.ByteLevel()


def _llama(backend: Tokenizer, config: Settings) -> None:
    adds_space = config.flag("add_prefix_space", True)
    scheme = "never"
    if adds_space:
        scheme = "always" if config.flag("legacy", False) else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    _fall_back_on_bytes(backend, strips_space=adds_space)


def _gemma(backend: Tokenizer, config: Settings) -> None:
    unknown = config.values["unk_token"]
    backend.model.unk_token = unknown["content"] if isinstance(unknown, dict) else str(unknown)
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    _fall_back_on_bytes(backend, strips_space=False)


def _fall_back_on_bytes(backend: Tokenizer, strips_space: bool) -> None:
    backend.model.byte_fallback = backend.model.fuse_unk = True
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(strips_space))])


def _tokens(**roles: str | None) -> dict[str, str | None]:
    return {f"{role}_token": text for role, text in roles.items()}


_END = "<|endoftext|>"
_QWEN_TOKENS = _tokens(eos=_END, unk=_END, pad=_END)
CLASSES: Mapping[str, TokenizerClass] = {
    GENERIC: TokenizerClass(),
    _GPT2: TokenizerClass(_gpt2, _tokens(bos=_END, eos=_END, unk=_END, pad=None)),
    _NEOX: TokenizerClass(
        _neox, _tokens(bos=_END, eos=_END, unk=_END, pad="<|padding|>"), frames=False
    ),
    _QWEN2: TokenizerClass(partial(_qwen, "qwen2"), _QWEN_TOKENS, resets_special=True),
    _QWEN35: TokenizerClass(partial(_qwen, "qwen35"), _QWEN_TOKENS),
    _LLAMA: TokenizerClass(_llama, _tokens(bos="<s>", eos="</s>", unk="<unk>")),
    _GEMMA: TokenizerClass(
        _gemma, _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
}
