"""Quantised safetensors checkpoints, and `quantization: int4`."""

import json
import shutil

import gguf
import pytest
import torch

from ftcluster.formats import ROUNDED
from ftcluster.shards import Role
from ftcoord.checkpoints import describe_checkpoint
from ftcoord.config import Config
from ftops.matrix import dequantise
from ftops.reference import ReferenceOps
from tests.checkpoints.support import assert_serves_as, edit_json, edited_tensors, refusal
from tests.support.checkpoints import open_model
from tests.support.gguf_files import wide_checkpoint
from tests.support.local_model import load_decoder
from tests.support.quantised import METHODS, write_quantised


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return wide_checkpoint("qwen2", tmp_path_factory.mktemp("wide"), num_key_value_heads=4)


@pytest.fixture
def write(original, tmp_path):
    reference = shutil.copytree(original, tmp_path / "reference")
    return lambda method, **options: write_quantised(
        reference, tmp_path / "model", method, **options
    )


def edit_method(folder, **changes):
    method = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=method | changes)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_matches_transformers_on_its_dequantised_values(
    ops, write, tmp_path, method, caplog
):
    folder = write(method, skip=["layers.1.self_attn.k_proj", "layers.2.mlp.gate_proj"])
    assert_serves_as(folder, tmp_path / "reference", ops)
    assert "has no use for" not in caplog.text

    def size(spec):
        return sum(weight.bytes_on(1) for weight in spec.layer_weights(0))

    planned = describe_checkpoint(Config(model=str(folder)))
    assert size(planned) == pytest.approx(size(open_model(folder).spec), rel=0.12)


@pytest.mark.parametrize("family", ["phi3", "gpt_neox"])
@pytest.mark.parametrize(
    "method",
    ["awq", "gptq-activation-order", "packed-4-asymmetric", "fp8-tensor", "compressed-fp8-block"],
)
def test_fused_matrices_are_taken_apart(ops, tmp_path, family, method):
    reference = wide_checkpoint(family, tmp_path / "reference")
    assert_serves_as(write_quantised(reference, tmp_path / "model", method), reference, ops)


@pytest.mark.parametrize("method", [name for name in METHODS if "partial" not in name])
def test_the_ranks_shares_add_up_to_the_whole_matrix(write, method):
    checkpoint = open_model(write(method), tensor_parallel=2)

    def matrices(*rank):
        layer = load_decoder(checkpoint, ReferenceOps(), Role(range(1, 2), *rank)).layers[1]
        qkv = torch.cat([piece.data for piece in layer.mixer.qkv.pieces])
        return qkv.chunk(3)[1], layer.mlp.down.pieces[0].data

    (key, down), (keys, downs) = matrices(), zip(matrices(0, 2), matrices(1, 2), strict=True)
    assert torch.equal(torch.cat(keys), key)
    assert torch.equal(torch.cat(downs, 1), down)


def test_ranks_that_would_cut_a_group_are_refused_with_the_size(write):
    message = refusal(write("gptq"), tensor_parallel=4)
    assert "256 inputs of layers.0.output.weight in GPTQ int4 blocks of 128" in message
    assert message.endswith("sizes that do: 1, 2")


def test_the_start_says_when_weights_grow_by_more_than_a_tenth(write, caplog):
    folder = write("gptq-activation-order")
    open_model(folder)
    assert "take more in memory" not in caplog.text
    open_model(folder, tensor_parallel=2)
    assert "6 weights take more in memory than in the checkpoint" in caplog.text


def test_activation_order_is_followed_even_if_the_config_denies_it(ops, write, tmp_path):
    edit_method(folder := write("gptq-activation-order"), desc_act=False)
    assert_serves_as(folder, tmp_path / "reference", ops)


def _groups(**weights):
    return {"config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 128} | weights}}}


@pytest.mark.parametrize(
    ("method", "changes", "named"),
    [
        ("awq", {"version": "gemv"}, 'quantization_config.version to "gemv"'),
        ("awq", {"group_size": 32}, "o_proj.scales with the shape [4, 256], but its config"),
        ("awq", {"quant_method": "gptq"}, "o_proj.qweight with the shape"),
        ("awq", {"quant_method": "bitsandbytes"}, "the supported values are awq"),
        ("gptq", {"bits": 3}, "only 4 and 8 bits"),
        ("gptq", {"group_size": 24}, "a multiple of 16"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("packed-4", {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ("packed-4", {"transform_config": {"config_groups": {}}}, "rotated weights"),
        ("packed-4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("packed-4", _groups(type="float"), "packed weights must be integers"),
        (
            "packed-4",
            _groups(symmetric=False),
            "lacks the tensor layers.0.self_attn.o_proj.weight_z",
        ),
        ("packed-4-asymmetric", _groups(group_size=32), "weight_zero_point, which its config"),
        ("fp8-block", {"fmt": "e5m2"}, "e5m2"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(write, method, changes, named):
    edit_method(folder := write(method), **changes)
    assert named in refusal(folder)


def test_fp8_weights_are_not_taken_for_plain_ones(write):
    edit_json((folder := write("fp8-block")) / "config.json", "quantization_config")
    assert "as F8_E4M3; use floats, or check that config.json has" in refusal(folder)


def test_a_group_that_does_not_exist_is_refused(write):
    with edited_tensors(folder := write("gptq-activation-order")) as tensors:
        tensors["model.layers.1.mlp.down_proj.g_idx"][5] = -1
    assert "has groups in layers.1.mlp.down_proj.g_idx" in refusal(folder)


@pytest.mark.parametrize("spread", ["normal", "heavy tails", "offset", "tiny"])
def test_int4_errs_less_than_q4_0(ops, spread):
    weight = torch.randn(64, 1056, generator=torch.Generator().manual_seed(0))
    weight = {"normal": weight, "heavy tails": weight**3, "offset": weight + 2}.get(
        spread, weight / 1e6
    )
    weight[3], weight[4, :300] = 0, 0
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = dequantise(ops.round_to(ROUNDED["int4"], weight))
    assert (ours - weight).norm() < 0.9 * (theirs - weight).norm()
    assert not ours[3].any()


def test_int4_keeps_the_tables_in_eight_bits(original):
    weights = open_model(original, quantization="int4").spec.weights()
    formats = {
        name: weights[f"{name}.weight"].format.name for name in ("embedding", "layers.0.up", "head")
    }
    assert formats == {"embedding": "int8", "layers.0.up": "int4", "head": "int8"}
