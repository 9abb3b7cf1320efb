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

from tests.support.checkpoints import tiny_checkpoint

ARCHITECTURES = {
    **{name: name for name in ("bloom", "glm4", "gpt2", "llama", "phi3", "qwen2", "qwen3")},
    "glm": "chatglm",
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


def wide_checkpoint(family, folder, layers=3, **settings):
    """A tiny checkpoint whose rows are whole blocks of any type."""
    gpt = {"n_embd": 256, "n_layer": layers}
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": layers}
    sizes |= {"head_dim": 64} if family in ("glm", "glm4", "qwen3") else {}
    sizes = {"gpt2": gpt, "bloom": {"hidden_size": 256, "n_layer": layers}}.get(family, sizes)
    return tiny_checkpoint(family, folder, **sizes | settings)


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
    [number] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    parameters = dict(model.named_parameters())
    most = -(-len(parameters) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=most)
    _add_settings(writer, model)
    add_tokenizer(writer, folder, "gpt-2", config.vocab_size)

    kinds, random = itertools.cycle(types), np.random.default_rng(0)
    for name, parameter in parameters.items():
        is_conv1d = architecture == "gpt2" and ".c_" in name and parameter.ndim == 2
        values = parameter.detach().numpy().T if is_conv1d else parameter.detach().numpy()
        rows = _row_order(config, name, len(values))
        kind = next(kinds) if values.ndim == 2 and "wpe" not in name else "F32"
        data = quantise(values[rows], kind, random)
        values[rows] = gguf.dequantize(data, Type[kind])
        spellings = (name, name.removeprefix("transformer."))
        found = (names.get_name(each, try_suffixes=(".weight", ".bias")) for each in spellings)
        writer.add_tensor(next(filter(None, found)), data, raw_dtype=Type[kind])
    model.save_pretrained(folder)
    edit(writer)
    return finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(Path(writer.path))[0]


def _row_order(config, name, count):
    rows, heads = np.arange(count), config.num_attention_heads
    if "query_key_value" in name:  # all the queries, then all the keys, then all the values
        return rows.reshape(heads, 3, -1).swapaxes(0, 1).ravel()
    if ARCHITECTURES[config.model_type] == "llama" and ("q_proj" in name or "k_proj" in name):
        return rows.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
    return rows


def _add_settings(writer, model):
    config, values = model.config, model.config.to_dict()
    heads = config.num_attention_heads
    head_size = values.get("head_dim") or config.hidden_size // heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(getattr(config, "max_position_embeddings", 2048))
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(heads)
    writer.add_head_count_kv(values.get("num_key_value_heads", heads))
    if "head_dim" in values:
        writer.add_key_length(head_size)
    if "rms_norm_eps" in values:
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    else:
        writer.add_layer_norm_eps(values.get("layer_norm_eps") or config.layer_norm_epsilon)
    if "use_parallel_residual" in values:
        writer.add_parallel_residual(config.use_parallel_residual)
    if config.model_type == "phi3":
        writer.add_sliding_window(config.sliding_window or 0)
    if rope := values.get("rope_parameters"):
        _add_rope(writer, model, rope, int(head_size * rope.get("partial_rotary_factor", 1)))


def _add_rope(writer, model, rope, channels):
    writer.add_rope_dimension_count(channels)
    writer.add_rope_freq_base(rope["rope_theta"])
    kind = rope["rope_type"]
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, channels, 2) / channels)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))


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
