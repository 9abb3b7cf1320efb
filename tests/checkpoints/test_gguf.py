"""A GGUF file gives what transformers gives with its dequantised values, or one clear refusal."""

import shutil

import gguf
import numpy as np
import pytest
import torch

from ftcluster.formats import GgufBlocks
from ftcluster.formats.gguf import BLOCK_TYPES
from ftcluster.shards import Role
from ftcoord.checkpoints import describe_checkpoint
from ftcoord.checkpoints.gguf import architectures
from ftcoord.config import Config
from ftops.matrix import Rows, dequantise
from ftops.reference import ReferenceOps
from tests.checkpoints.mock_hub import NAME, succeeded
from tests.checkpoints.support import PROMPT, VARIANTS, assert_serves_as, refusal
from tests.support.checkpoints import END_ID, open_model, reference_scores
from tests.support.cluster import BIN
from tests.support.gguf_files import (
    ARCHITECTURES,
    EVERY_TYPE,
    QUANTISED,
    wide_checkpoint,
    write_gguf,
)
from tests.support.local_model import LocalModel, TwoRanks, load_decoder

_LONGROPE = {"short_factor": [1 + n / 16 for n in range(24)], "long_factor": [9.0] * 24}
_YARN = VARIANTS["llama-yarn"]["rope_parameters"] | {"mscale": 0.8, "mscale_all_dim": 0.8}
SETTINGS = {
    **{family: {} for family in ARCHITECTURES},
    **{
        name: VARIANTS[name]
        for name in ("llama-biased-tied", "llama-linear", "llama-llama3", "llama-yarn", "phi3")
    },
    **{name: VARIANTS[name] for name in VARIANTS if name.startswith(("gemma4_text-", "glm4_moe-"))},
    "deepseek_v3-yarn": {"rope_parameters": _YARN, "q_lora_rank": None, "norm_topk_prob": False},
    # A file implies the scale and the pattern of the windows.
    "gemma3_text": VARIANTS["gemma3_text-scaled-capped"]
    | {
        "attention_bias": False,
        "query_pre_attn_scalar": 64,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    },
    "gpt_neox-serial": VARIANTS["gpt_neox-serial"],
    "mistral": VARIANTS["mistral-no-window"],  # llama.cpp's converter leaves a window out
    "phi3-longrope": {
        "original_max_position_embeddings": 32,
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75, **_LONGROPE},
    },
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return wide_checkpoint("llama", tmp_path_factory.mktemp("wide"), layers=2)


@pytest.fixture
def write(original, tmp_path):
    """Writes the model under a name in tmp_path/files."""

    def write(name, types=("Q4_K", "Q6_K", "Q4_K"), **options):
        folder = shutil.copytree(original, tmp_path / "reference", dirs_exist_ok=True)
        (path := tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        return write_gguf(folder, path, types, **options)

    return write


def test_no_type_or_architecture_goes_untested():
    assert set(QUANTISED) == set(BLOCK_TYPES)
    assert set(ARCHITECTURES.values()) == set(architectures.ARCHITECTURES)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # some scales are not finite
@pytest.mark.parametrize("kind", QUANTISED)
def test_any_bytes_decode_to_the_very_values_that_the_gguf_package_gives(ops, kind):
    format, shape = GgufBlocks(type=kind), (150, 8192)  # more than is decoded at a time
    data = np.random.default_rng(0).integers(0, 256, format.planes(shape)["weight"].shape, np.uint8)
    expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    decoded = format.decode({"weight": data}, shape)
    held = ops.embed(ops.pack([Rows(decoded)], torch.float16), torch.arange(150, dtype=torch.int32))
    finite = expected.isfinite()
    assert finite.float().mean() > 0.8
    assert torch.equal(dequantise(decoded)[finite], expected[finite])
    assert torch.equal(held[finite], expected[finite])


@pytest.mark.parametrize("variant", SETTINGS)
def test_a_family_in_mixed_types_matches_transformers(ops, tmp_path, variant, caplog):
    folder = wide_checkpoint(variant.partition("-")[0], tmp_path / "reference", **SETTINGS[variant])
    first = list(SETTINGS).index(variant) % len(EVERY_TYPE)
    path = write_gguf(folder, tmp_path / "model.gguf", EVERY_TYPE[first:] + EVERY_TYPE[:first])
    assert_serves_as(path, folder, ops)
    assert "has no use for" not in caplog.text
    assert describe_checkpoint(Config(model=str(path))).weights() == open_model(path).spec.weights()


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_5_text"])
def test_two_ranks_divide_what_a_file_lays_out_in_its_own_way(tmp_path, family):
    folder = wide_checkpoint(family, tmp_path / "reference", layers=2)
    path = write_gguf(folder, tmp_path / "model.gguf", ["Q8_0", "MXFP4", "Q4_1"])
    scores = TwoRanks(path, ReferenceOps, dtype="float32").scores(PROMPT)
    assert scores == pytest.approx(reference_scores(folder, PROMPT), abs=1e-3)


def test_a_block_that_predicts_further_tokens_is_passed_over(write, ops):
    def edit(writer):
        writer.add_block_count(3)
        writer.add_nextn_predict_layers(1)
        writer.add_tensor("blk.2.nextn.enorm.weight", np.ones(256, np.float32))

    plain, longer = write("plain.gguf"), write("longer.gguf", edit=edit)
    assert LocalModel(longer, ops).scores(PROMPT) == LocalModel(plain, ops).scores(PROMPT)


@pytest.mark.parametrize("kind", QUANTISED)
def test_weights_take_the_memory_that_was_planned_and_about_their_files_size(
    ops, write, kind, caplog
):
    checkpoint = open_model(path := write("model.gguf", [kind]))
    layer = load_decoder(checkpoint, ops, Role(range(1))).layers[0]
    matrices = layer.mixer.qkv, layer.mixer.output, layer.mlp.up, layer.mlp.down
    held = sum(piece.data.nbytes for matrix in matrices for piece in matrix.pieces)
    planned = sum(w.bytes_on(1) for w in checkpoint.spec.layer_weights(0) if len(w.shape) == 2)
    tensors = gguf.GGUFReader(path).tensors
    stored = sum(t.n_bytes for t in tensors if t.name.startswith("blk.0.") and len(t.shape) == 2)
    assert held == pytest.approx(planned, rel=0.005)
    assert stored <= held < 1.07 * stored
    assert not caplog.get_records("call")


def test_a_file_of_floats_is_a_plain_checkpoint(write, ops, tmp_path):
    path = write("model.gguf", ["F16"])
    assert open_model(path).spec.dtype == "float16"
    weights = open_model(path, quantization="int4").spec.weights()
    assert weights["layers.0.up.weight"].format.name == "int4"


def test_a_quantised_file_is_never_rounded_again(write):
    assert "already quantised (Q4_K)" in refusal(write("model.gguf"), quantization="int8")


def test_the_tokenizer_ends_and_sampling_come_from_the_file(write):
    def edit(writer):
        writer.add_eot_token_id(7)
        writer.add_sampling_temp(0.5)
        writer.add_sampling_top_k(20)

    checkpoint = open_model(write("model.gguf", edit=edit))
    assert checkpoint.end_ids == {7, END_ID}
    assert checkpoint.defaults == {"temperature": 0.5, "top_k": 20}
    ids = checkpoint.tokenizer.encode_chat([{"role": "user", "content": "hi"}])
    assert checkpoint.tokenizer.decode(ids, False) == "<|turn|>user\nhi<|end|>\n<|turn|>assistant\n"


def test_parts_are_one_model_and_each_must_be_there(write, ops):
    expected = LocalModel(write("whole/model.gguf"), ops).scores(PROMPT)
    first = write("split/model.gguf", parts=3)
    _, second, third = sorted(first.parent.iterdir())
    for name in (first, second, first.parent):
        assert LocalModel(name, ops).scores(PROMPT) == expected

    assert "is part 1 of 3" in refusal(shutil.copy(first, first.parent.parent / "renamed.gguf"))
    shutil.copy(second, third)
    assert f"{third} is part 2 of 3" in refusal(first)
    third.unlink()
    assert f"lacks the part {third.name}" in refusal(first)


def test_a_folder_of_several_files_lists_them_until_one_is_chosen(write, original):
    folder = write("Tiny-Q4_K.gguf").parent
    (folder / "mmproj-Tiny-F16.gguf").touch()
    shutil.copy(original / "config.json", folder)
    assert open_model(folder).spec.formats["head.weight"].name == "Q4_K"

    write("Tiny.q8_0.gguf", ["Q8_0"])
    write("Q4_K_M/Tiny-Q4_K_M.gguf", ["Q5_0"], parts=2)
    listed = "Q4_K_M/Tiny-Q4_K_M-00001-of-00002.gguf, Tiny-Q4_K.gguf, Tiny.q8_0.gguf"
    assert "has several GGUF files" in refusal(folder)
    assert refusal(folder).endswith(listed)
    assert "has no GGUF file for Q2_K" in refusal(f"{folder}:Q2_K")
    chosen = {"Q4_K": "Q4_K", "Q8_0": "Q8_0", "Q4_K_M": "Q5_0", "Tiny.q8_0.gguf": "Q8_0"}
    for choice, kind in chosen.items():
        assert open_model(f"{folder}:{choice}").spec.formats["head.weight"].name == kind


def add_iq2(writer):
    kind = gguf.GGMLQuantizationType.IQ2_XS
    writer.add_tensor("blk.1.ffn_up_exps.weight", np.zeros((4, 74), np.uint8), raw_dtype=kind)


def with_key(key, value):
    return lambda writer: writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (add_iq2, "as IQ2_XS, which is not supported"),
        (with_key("general.architecture", "mamba"), '"mamba": the supported values are bloom'),
        (with_key("general.type", "adapter"), "general.type"),
        (with_key("prism.hadamard.size", 64), "rotated weights"),
        (with_key("llama.attention.causal", False), "llama.attention.causal"),
        (with_key("llama.attention.head_count", 2**30), "does not fit"),
        (with_key("llama.attention.head_count_kv", 4), "blk.0.attn_k.weight with the shape"),
        (with_key("llama.block_count", 2**30), "fewer tensors"),
        (with_key("llama.block_count", 3), "lacks the tensor blk.2"),
        (with_key("llama.block_count", 1), "has the tensor 'blk.1."),
        (with_key("llama.rope.scaling.type", "spiral"), "llama.rope.scaling.type"),
        (with_key("tokenizer.ggml.pre", "mystery"), '"mystery": that is not supported; set `tok'),
        (with_key("tokenizer.ggml.model", "bert"), "tokenizer.ggml.model"),
        (with_key("tokenizer.chat_template", "{% if"), "cannot load the tokenizer"),
    ],
)
def test_what_cannot_be_served_is_named(write, edit, named):
    assert named in refusal(write("model.gguf", edit=edit))


def test_another_tokenizer_stands_in_for_one_that_is_not_supported(write, original):
    path = write("model.gguf", edit=with_key("tokenizer.ggml.pre", "mystery"))
    assert open_model(path, tokenizer=str(original)).tokenizer.can_chat


def test_ranks_that_would_cut_a_block_are_refused_with_the_size(write):
    message = refusal(write("model.gguf"), tensor_parallel=2)
    assert "256 inputs of layers.0.output.weight in Q6_K blocks of 256; sizes that do: 1" in message


def test_the_hub_sends_only_the_chosen_file_and_only_once(write, hub):
    write("Tiny-Q8_0.gguf", ["Q8_0"])
    first = write("Q4_K_M/Tiny-Q4_K_M.gguf", parts=2)
    hub.publish(first.parent.parent)
    assert "Tiny-Q8_0.gguf" in hub.refused()
    plan = hub.start([BIN / "ftcoord", "plan", f"--model={NAME}:q8_0", "--memory=1GiB"])
    assert "2 layers, Q8_0" in succeeded(plan)
    assert not hub.downloads

    model = f"{NAME}:Q4_K_M"
    for process in [hub.start_fetch(model=model) for _ in range(2)]:
        succeeded(process)
    assert sorted(hub.downloads) == [f"Q4_K_M/Tiny-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.requests.clear()
    hub.fetch(model=model, HF_HUB_OFFLINE="1")
    assert not hub.requests


def test_a_file_on_the_hub_is_refused_before_its_download(write, hub):
    write("Tiny-IQ2.gguf", edit=add_iq2, parts=2)
    write("Tiny-mamba.gguf", edit=with_key("general.architecture", "mamba"))
    cut = write("Tiny-cut.gguf")
    cut.write_bytes(cut.read_bytes()[:-100])
    hub.publish(cut.parent)
    for choice, named in {"IQ2": "as IQ2_XS", "mamba": '"mamba"', "cut": "truncated"}.items():
        assert named in hub.refused(model=f"{NAME}:{choice}")
    assert not hub.downloads
