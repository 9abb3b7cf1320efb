"""The folders that FasterTransformer's GPT, OPT and BLOOM converters wrote, for any GPU count.

Each tensor is a bare row-major array in a file of its own, or in one file for each GPU. The
layers' matrices are [in, out].
"""

import configparser
import itertools
import math

from ftcluster.errors import UserError
from ftcluster.manifest import Stored, View
from ftcluster.records import DTYPE_BYTES, Dtype
from ftcluster.spec import Activation, DenseMlp, Embedding, Head, LayerSpec, Norm
from ftcluster.text import read_text
from ftcoord.checkpoints.architecture import Architecture, each_layer, post_norm
from ftcoord.checkpoints.contents import Contents
from ftcoord.checkpoints.families.common import alibi_slopes, attention, make_spec
from ftcoord.checkpoints.families.gpt import BIASED, megatron_layer
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings

_CONFIG = "config.ini"

_DTYPES: dict[str, Dtype] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_ACTIVATIONS: dict[str, Activation] = {"Gelu": "gelu_tanh", "Relu": "relu"}
# The axis along which the GPUs' files join. All other tensors are in one file.
_JOINED = {
    "query_key_value.weight": -1,
    "query_key_value.bias": -1,
    "dense.weight": 0,
    "dense_h_to_4h.weight": -1,
    "dense_h_to_4h.bias": -1,
    "dense_4h_to_h.weight": 0,
}


def wrote(repository: Repository) -> bool:
    """People often copy the original config.json into such a folder, along with the tokenizer."""
    names = repository.names
    return _CONFIG in names and ("config.json" not in names or "model.wte.bin" in names)


def read_config(repository: Repository) -> Settings:
    """The [gpt] section, with its dtype and end id also under the names that config.json uses."""
    [path] = repository.fetch([_CONFIG])
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";",))
    try:
        parser.read_string(read_text(path, errors="replace"), _CONFIG)
    except configparser.Error as error:
        raise UserError(f"{path} is not a valid INI file: {error}") from None
    if "gpt" not in parser:
        raise UserError(
            f"{path} has the sections {parser.sections()}, and only [gpt] is supported; "
            "name the checkpoint that it was converted from"
        )
    if "structure" in parser:
        Settings(dict(parser["structure"]), str(path)).require("gpt_with_moe", False)
    config = Settings(dict(parser["gpt"]), str(path))
    also = {
        "dtype": config.choice("weight_data_type", _DTYPES, "fp32"),
        "eos_token_id": config.ids("end_id"),
    }
    return Settings({**config.values, **also}, config.origin)


def architecture_of(config: Settings, repository: Repository) -> Architecture:
    config.require("has_adapters", False)
    config.require("num_tasks", 0)
    heads, learned = config.size("head_num"), config.flag("has_positional_encoding", True)
    head_size = config.size("size_per_head")
    hidden = heads * head_size
    slopes = alibi_slopes(heads) if config.flag("use_attention_linear_bias", False) else None
    normalised = config.choice(
        "layernorm_type", {"pre_layernorm": False, "post_layernorm": True}, "pre_layernorm"
    )
    # BLOOM's converter says post_layernorm where only the residual is taken after the norm.
    norm_last = normalised and config.get("model_variant", str, "") != "bloom-post"
    # The GPT-2 converter records none. This is GPT-2's own; FasterTransformer took 1e-6.
    norm = Norm(kind="layer", eps=config.number("layernorm_eps", 1e-5))
    layer = LayerSpec(
        mixer=attention(config, heads, head_size, alibi_slopes=slopes, **BIASED),
        mlp=DenseMlp(
            size=config.size("inter_size", default=4 * hidden),
            activation=config.choice("activation_type", _ACTIVATIONS, "Gelu"),
            bias=True,
        ),
        attention_norm=norm,
        mlp_norm=norm,
        residual="normalised" if normalised else "serial",
    )
    positions = config.size("max_pos_seq_len", default=None if learned else 2048)
    spec = make_spec(
        config,
        [layer] * config.size("num_layer"),
        hidden_size=hidden,
        max_positions=positions,
        embedding=Embedding(
            positions=positions if learned else 0,
            norm=norm if config.flag("has_pre_decoder_layernorm", False) else None,
        ),
        head=Head(norm=norm if config.flag("has_post_decoder_layernorm", True) else None),
    )
    parts = {"embedding": "wte", **each_layer(spec, "layers", megatron_layer("attention"))}
    if learned:
        parts["positions"] = "wpe"
    if spec.embedding.norm:
        parts["embedding_norm"] = "pre_decoder_layernorm"
    if "model.lm_head.weight.bin" in repository.names:
        parts["head"] = "lm_head"
    if spec.head.norm:
        if norm_last:
            raise config.refusal("layernorm_type", "that needs has_post_decoder_layernorm = 0")
        parts["final_norm"] = "final_layernorm"
    if norm_last:
        spec, parts = post_norm(spec, parts)
    return Architecture(
        spec,
        parts,
        tied=True,
        transposed="layers.",
        qkv_groups=_gpu_count(config, repository),  # each GPU's file has its own Q, K and V
    )


def read_contents(repository: Repository, architecture: Architecture) -> Contents:
    """The files record no shapes, so they are taken from the config and checked by size."""
    layouts = {}
    for source in architecture.sources():
        axis = _JOINED.get(".".join(source.name.split(".")[-2:]))
        stem = "model." + source.name.replace("wte.weight", "wte").replace("wpe.weight", "wpe")
        shape = list(source.shape[::-1] if source.transposed else source.shape)
        names = [f"{stem}.bin"]
        if axis is not None:
            names = [f"{stem}.{gpu}.bin" for gpu in range(architecture.qkv_groups)]
            shape[axis] //= len(names)
        layouts[source.name] = names, shape, (axis or 0) % len(shape)
    repository.fetch([name for names, _, _ in layouts.values() for name in names])

    contents, dtype = Contents(repository), architecture.spec.dtype
    for tensor, (names, shape, axis) in layouts.items():
        views, size = [], math.prod(shape) * DTYPE_BYTES[dtype]
        for name in names:
            file = contents.add_file(repository.folder / name)
            if (found := contents.files[file].size) != size:
                raise UserError(
                    f"{repository.folder / name} has {found} bytes, but {_CONFIG} calls for {size} "
                    f"({dtype} {shape}); check that the file is whole and belongs to this config"
                )
            views.append(View.row_major(file, 0, shape, DTYPE_BYTES[dtype]))
        contents.tensors[tensor] = Stored(dtype=dtype, views=tuple(views), axis=axis)
    return contents


def _gpu_count(config: Settings, repository: Repository) -> int:
    """The OPT converter does not record it, but the files show it."""
    stem = "model.layers.0.attention.query_key_value.weight"
    found = next(n for n in itertools.count(1) if f"{stem}.{n}.bin" not in repository.names)
    return config.size("tensor_para_size", default=found)
