"""Tiny checkpoints as GGUF files, written by the `gguf` package and laid out as llama.cpp does."""

import itertools
import json
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from tests.support.checkpoints import TINY_CONFIGS, tiny_checkpoint
from tests.support.gguf_layout import add_settings, tensors_of

ARCHITECTURES = {
    **{name: name for name in ("bloom", "glm4", "gpt2", "llama", "phi3", "qwen2", "qwen3")},
    **{name: name for name in ("granite", "granitemoe")},
    "deepseek_v3": "deepseek2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm": "chatglm",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "ministral3": "mistral3",
    "mixtral": "llama",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "gpt_neox": "gptneox",
    "mistral": "llama",
}
# The package cannot quantise to these, so they get random bytes. Where a block has its float16s:
_FLOAT16_FIELDS = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
}
QUANTISED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", *_FLOAT16_FIELDS]
EVERY_TYPE = [*QUANTISED, "F32", "F16", "BF16"]


# What takes the place of each size that a family's tiny config has.
_WIDE = {
    "hidden_size": 256,
    "n_embd": 256,
    "intermediate_size": 512,
    "head_dim": 64,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 256,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "q_lora_rank": 256,
    "kv_lora_rank": 256,
    "v_head_dim": 64,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}


def wide_checkpoint(family, folder, layers=3, **settings):
    """A tiny checkpoint whose rows are whole blocks of any type."""
    tiny = TINY_CONFIGS[family] | settings
    sizes = {key: size for key, size in _WIDE.items() if tiny.get(key)}
    if "layer_types" not in settings:
        sizes["n_layer" if "n_layer" in tiny else "num_hidden_layers"] = layers
        sizes |= {"layer_types": tiny["layer_types"][:layers]} if "layer_types" in tiny else {}
    return tiny_checkpoint(family, folder, **settings | sizes)


def quantise(values, kind, random):
    """The bytes of a matrix of this type: `values`, or random ones that are as large."""
    if kind not in _FLOAT16_FIELDS:
        return gguf.quantize(values, Type[kind])
    rows, row_bytes = gguf.quant_shape_to_byte_shape(values.shape, Type[kind])
    blocks = random.integers(0, 256, (rows, row_bytes), np.uint8)
    halves = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[Type[kind]][1]).view(np.float16)
    fields = [at // 2 for at in _FLOAT16_FIELDS[kind]]

    def decoded(*scales):
        halves[:, fields] = scales[: len(fields)]
        return gguf.dequantize(blocks, Type[kind])

    centring = -decoded(1, 0).mean() / decoded(0, 1).mean() if len(fields) == 2 else 0
    scale = values.std() / decoded(1, centring).std()
    sizes = random.uniform(0.5, 1.5, (len(halves), 1)) * random.choice([-1, 1], (len(halves), 1))
    halves[:, fields] = sizes * [scale, scale * centring][: len(fields)]
    return blocks


def write_gguf(folder, path, types=("F32",), *, parts=1, edit=lambda writer: None):
    """Write a checkpoint as GGUF, with `types` in turn for its matrices. Returns the first file.

    The folder is saved again with what the package makes of those bytes, to be the reference.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    tensors = list(tensors_of(model, architecture))
    most = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=most)
    add_settings(writer, model)
    add_tokenizer(writer, folder, "gpt-2", config.vocab_size)

    kinds, random = itertools.cycle(types), np.random.default_rng(0)
    for name, values, places, stored in tensors:
        if stored is not None:
            writer.add_tensor(name, np.ascontiguousarray(stored))
            continue
        kind = next(kinds)
        if places.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0]:
            kind = "F16"  # as llama.cpp falls back
        data = quantise(values[places.reshape(-1, places.shape[-1])], kind, random)
        values[places] = gguf.dequantize(data, Type[kind]).reshape(places.shape)
        writer.add_tensor(name, data.reshape(*places.shape[:-1], -1), raw_dtype=Type[kind])
    model.save_pretrained(folder)
    edit(writer)
    return finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(writer.path))[0]


def add_tokenizer(writer, source, splitting, size=None):
    """The keys for a byte-level tokenizer. `size` pads the vocabulary, as a model's table may."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    texts = {number: text for text, number in tokenizer.get_vocab().items()}
    kinds = dict.fromkeys(texts, TokenType.NORMAL)
    for number, token in tokenizer.added_tokens_decoder.items():
        kinds[number] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    ids = range(size or len(texts))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in ids])
    writer.add_token_types([kinds.get(number, TokenType.UNUSED) for number in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
