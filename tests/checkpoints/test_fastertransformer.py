"""FasterTransformer's converted folders say what the models that they came from say."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.support import DATA, PROMPT, assert_close, expected_cases, refusal
from tests.support.checkpoints import (
    END_ID,
    VOCAB_SIZE,
    open_model,
    reference_greedy,
    tiny_checkpoint,
)
from tests.support.local_model import LocalModel


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("name", ["gpt2-tiny-ft/1-gpu", "gpt2-tiny-ft/2-gpu"])
def test_what_the_gpt_converter_wrote_matches_the_original(ops, name, stages):
    model = LocalModel(DATA / name, ops, stages=stages, dtype="float32")
    assert model.checkpoint.end_ids == {511}
    for prompt, expected in expected_cases(name):
        assert_close(model.greedy(prompt, 16), expected)


def write_folder(folder, gpus, ends, layers, **settings):
    """The converters' layout. `layers` have [out, in] matrices, and QKV as [3, hidden, ...]."""
    files = dict(ends)
    for number, layer in enumerate(layers):
        for name, tensor in layer.items():
            stem, is_matrix = f"layers.{number}.{name}", name.endswith("weight")
            tensor = tensor.movedim(-1, 0) if is_matrix else tensor
            if "query_key_value" in name or "h_to_4h" in name:
                files |= {f"{stem}.{n}": part for n, part in enumerate(tensor.chunk(gpus, -1))}
            elif is_matrix and "dense" in name:
                files |= {f"{stem}.{n}": part for n, part in enumerate(tensor.chunk(gpus, 0))}
            else:
                files[stem] = tensor
    folder.mkdir()
    for name, tensor in files.items():
        tensor.contiguous().numpy().tofile(folder / f"model.{name}.bin")
    sizes = {"head_num": 4, "size_per_head": 16, "num_layer": 4, "vocab_size": VOCAB_SIZE}
    settings |= sizes | {"end_id": END_ID, "weight_data_type": "fp32", "layernorm_eps": "1e-5"}
    lines = [f"{key} = {value}" for key, value in settings.items()]
    (folder / "config.ini").write_text("\n".join(["[gpt]", *lines]))
    return folder


def renamed(tensors, scope, modules):
    return {
        f"{new}.{kind}": tensors[f"{scope}{old}.{kind}"]
        for new, old in modules.items()
        for kind in ("weight", "bias")
    }


@pytest.mark.parametrize(("gpus", "like_350m"), [(1, False), (2, True), (4, False)])
def test_the_opt_converters_layout_matches_transformers(ops, tmp_path, gpus, like_350m):
    settings = {"do_layer_norm_before": False, "word_embed_proj_dim": 32} if like_350m else {}
    original = tiny_checkpoint("opt", tmp_path / "opt", **settings)
    stored = load_file(original / "model.safetensors")
    tensors = {name.removeprefix("model.decoder."): t for name, t in stored.items()}
    table = tensors["embed_tokens.weight"]
    ends = {"wte": table, "lm_head.weight": table, "wpe": tensors["embed_positions.weight"][2:]}
    if like_350m:
        ends["wte"] = table @ tensors["project_in.weight"].T
        ends["lm_head.weight"] = table @ tensors["project_out.weight"]
    else:
        ends |= renamed(tensors, "", {"final_layernorm": "final_layer_norm"})
    modules = {
        "input_layernorm": "self_attn_layer_norm",
        "attention.dense": "self_attn.out_proj",
        "post_attention_layernorm": "final_layer_norm",
        "mlp.dense_h_to_4h": "fc1",
        "mlp.dense_4h_to_h": "fc2",
    }
    layers = [renamed(tensors, f"layers.{n}.", modules) for n in range(4)]
    for n, layer in enumerate(layers):
        for kind in ("weight", "bias"):
            parts = [tensors[f"layers.{n}.self_attn.{part}_proj.{kind}"] for part in "qkv"]
            layer[f"attention.query_key_value.{kind}"] = torch.stack(parts)
    folder = write_folder(
        *(tmp_path / "converted", gpus, ends, layers),
        inter_size=160,
        max_pos_seq_len=2048,
        activation_type="Relu",
        layernorm_type="post_layernorm" if like_350m else "pre_layernorm",
        has_post_decoder_layernorm=int(not like_350m),
    )
    model = LocalModel(folder, ops, stages=3)
    assert_close(model.greedy(PROMPT, 8), reference_greedy(original, PROMPT, 8))


@pytest.mark.parametrize(("gpus", "order"), [(1, "pre"), (2, "post"), (4, "pre")])
def test_the_bloom_converters_layout_matches_transformers(ops, tmp_path, gpus, order):
    settings = {"apply_residual_connection_post_layernorm": order == "post"}
    original = tiny_checkpoint("bloom", tmp_path / "bloom", **settings)
    tensors = load_file(original / "model.safetensors")
    norms = {"pre_decoder_layernorm": "word_embeddings_layernorm", "final_layernorm": "ln_f"}
    ends = renamed(tensors, "transformer.", norms)
    ends["wte"] = tensors["transformer.word_embeddings.weight"]
    same = "input_layernorm", "post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"
    modules = {name: name for name in same}
    modules |= {f"attention.{m}": f"self_attention.{m}" for m in ("query_key_value", "dense")}
    layers = [renamed(tensors, f"transformer.h.{n}.", modules) for n in range(4)]
    for layer in layers:
        for name in ("attention.query_key_value.weight", "attention.query_key_value.bias"):
            layer[name] = layer[name].unflatten(0, (4, 3, 16)).transpose(0, 1).flatten(1, 2)
    folder = write_folder(
        *(tmp_path / "converted", gpus, ends, layers),
        inter_size=256,
        tensor_para_size=gpus,
        model_variant=f"bloom-{order}",
        layernorm_type=f"{order}_layernorm",
        has_positional_encoding=False,
        has_pre_decoder_layernorm=True,
        use_attention_linear_bias=True,
    )
    model = LocalModel(folder, ops, stages=3)
    assert_close(model.greedy(PROMPT, 8), reference_greedy(original, PROMPT, 8))


@pytest.fixture
def converted(tmp_path):
    return shutil.copytree(DATA / "gpt2-tiny-ft" / "2-gpu", tmp_path / "2-gpu")


def edit_config(folder, old, new):
    path = folder / "config.ini"
    path.write_text(path.read_text().replace(old, new))


def test_a_config_may_have_comments_and_no_gpu_count(converted):
    before = open_model(converted)
    edit_config(converted, "tensor_para_size = 2", "")
    edit_config(converted, "num_layer = 4", "num_layer = 4 ; as trained")
    after = open_model(converted)
    assert (after.spec, after.manifest) == (before.spec, before.manifest)


def test_a_folder_takes_its_tokenizer_from_elsewhere(converted, tiny_llama):
    assert open_model(converted).tokenizer is None
    assert open_model(converted, tokenizer=str(tiny_llama)).tokenizer.encode("a") == [97]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("[gpt]", "[gptj]", "only [gpt] is supported"),
        ("[gpt]", "", "not a valid INI file"),
        ("[gpt]", "[structure]\ngpt_with_moe = 1\n[gpt]", "gpt_with_moe"),
        ("[gpt]", "[gpt]\nhas_adapters = true", "has_adapters"),
        ("[gpt]", "[gpt]\nnum_tasks = 3", "num_tasks"),
        ("[gpt]", "[gpt]\nactivation_type = GeGLU", "activation_type"),
        ("fp16", "fp32", "has 65536 bytes, but config.ini calls for 131072"),
        ("tensor_para_size = 2", "tensor_para_size = 4", "lacks the file"),
    ],
)
def test_a_config_that_cannot_be_followed_is_explained(converted, old, new, expected):
    edit_config(converted, old, new)
    assert expected in refusal(converted)


def test_a_short_file_is_an_error_and_the_folder_above_gets_a_hint(converted):
    (path := converted / "model.layers.2.attention.dense.weight.1.bin").write_bytes(bytes(10))
    assert f"{path} has 10 bytes" in refusal(converted)
    assert "name its folder 2-gpu" in refusal(converted.parent)
