"""The same weights give the same output however they are stored, and a bad file one clear error."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.support import DATA, PROMPT, assert_close, edit_json, edited_tensors, refusal
from tests.support.checkpoints import open_model, reference_greedy, tiny_checkpoint
from tests.support.local_model import LocalModel

SAVERS = {
    "safetensors": ("model", ".safetensors", save_file),
    "zip": ("pytorch_model", ".bin", torch.save),
    "legacy": (
        "pytorch_model",
        ".bin",
        lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    ),
}


def take_tensors(folder):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def save(tensors, folder, kind, shards=1):
    """Returns the last file written."""
    stem, suffix, write = SAVERS[kind]
    numbered = [f"{stem}-{n + 1:05}-of-{shards:05}{suffix}" for n in range(shards)]
    files = numbered if shards > 1 else [stem + suffix]
    weight_map = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        write({name: t for name, t in tensors.items() if weight_map[name] == file}, folder / file)
    if shards > 1:
        edit_json(folder / f"{stem}{suffix}.index.json", weight_map=weight_map)
    return folder / files[-1]


@pytest.fixture(scope="module")
def original(tmp_path_factory, ops):
    """GPT-2, whose matrices are fused and transposed and whose head is tied, and its output."""
    folder = tiny_checkpoint("gpt2", tmp_path_factory.mktemp("gpt2"))
    return folder, LocalModel(folder, ops).greedy(PROMPT, 6)


@pytest.fixture
def gpt2(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "modèle à tester")


@pytest.fixture
def assert_unchanged(original, gpt2, ops):
    def check():
        assert LocalModel(gpt2, ops, stages=3).greedy(PROMPT, 6) == original[1]

    return check


@pytest.mark.parametrize("prefix", ["transformer.", ""])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", SAVERS)
def test_format_shards_and_prefix_change_nothing(gpt2, assert_unchanged, kind, shards, prefix):
    tensors = {prefix + n.removeprefix("transformer."): t for n, t in take_tensors(gpt2).items()}
    tensors[f"{prefix}h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    tensors[f"{prefix}h.0.attn.masked_bias"] = torch.tensor(-1e4)
    save(tensors, gpt2, kind, shards)
    assert_unchanged()


def test_a_tensor_with_and_without_the_prefix_must_be_the_same(gpt2, assert_unchanged):
    with edited_tensors(gpt2) as tensors:
        tensors["ln_f.weight"] = tensors["transformer.ln_f.weight"].clone()
    assert_unchanged()

    with edited_tensors(gpt2) as tensors:
        tensors["ln_f.weight"] += 1
    assert "ln_f.weight and transformer.ln_f.weight" in refusal(gpt2)


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_pickled_tensors_may_be_views_and_parameters(gpt2, assert_unchanged, kind):
    def disguised(tensor, number):
        padded = torch.stack([tensor, tensor], -1)
        return [
            tensor.t().contiguous().t(),
            padded[..., 1],
            torch.stack([tensor * 0, tensor])[1],
            torch.nn.Parameter(tensor),
            padded.transpose(0, -2).contiguous().transpose(0, -2)[..., 0],
        ][number % 5]

    tensors = take_tensors(gpt2).items()
    save({name: disguised(t, n) for n, (name, t) in enumerate(tensors)}, gpt2, kind)
    assert_unchanged()


@pytest.mark.parametrize(
    "stored", [["transformer.wte"], ["lm_head"], ["transformer.wte", "lm_head"]]
)
def test_a_tied_table_may_be_stored_under_either_name_or_both(gpt2, assert_unchanged, stored):
    with edited_tensors(gpt2) as tensors:
        table = tensors.pop("transformer.wte.weight")
        tensors |= {f"{name}.weight": table.clone() for name in stored}
    assert "head.weight" not in open_model(gpt2).manifest.tensors
    assert_unchanged()


def test_a_stored_head_that_differs_overrules_the_tie(gpt2, ops):
    with edited_tensors(gpt2) as tensors:
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"].flip(0)
    assert_close(LocalModel(gpt2, ops).greedy(PROMPT, 6), reference_greedy(gpt2, PROMPT, 6))


def test_the_first_chatglm_ignores_a_stored_head_as_its_original_does(tmp_path, caplog):
    folder = shutil.copytree(DATA / "chatglm-6b-tiny", tmp_path / "chatglm")
    for path in folder.glob("*.bin"):
        tensors = torch.load(path).items()
        torch.save({name: -t if "lm_head" in name else t for name, t in tensors}, path)
    assert "head.weight" not in open_model(folder).manifest.tensors
    assert not caplog.get_records("call")


def test_gpt_neox_may_have_the_names_of_its_state_dict(tmp_path, ops):
    expected = LocalModel(tiny_checkpoint("gpt_neox", tmp_path), ops).greedy(PROMPT, 6)
    with edited_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"] = tensors.pop("embed_out.weight")
    assert LocalModel(tmp_path, ops).greedy(PROMPT, 6) == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_may_be_mixed_with_float32(llama, ops, dtype):
    tensors = take_tensors(llama).items()
    save({n: t if "norm" in n else t.to(getattr(torch, dtype)) for n, t in tensors}, llama, "zip")
    edit_json(llama / "config.json", "dtype")
    assert open_model(llama).spec.dtype == dtype
    model = LocalModel(llama, ops, dtype="float32")
    assert_close(model.greedy(PROMPT, 6), reference_greedy(llama, PROMPT, 6))


@pytest.mark.parametrize("kept", [0, 5, 300, -1000])
@pytest.mark.parametrize("kind", SAVERS)
def test_a_truncated_file_is_named(gpt2, kind, kept):
    path = save(take_tensors(gpt2), gpt2, kind, shards=2)
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{path} is truncated or damaged" in refusal(gpt2)


@pytest.mark.parametrize("kind", ["safetensors", "zip"])
def test_a_git_lfs_pointer_is_recognised(gpt2, kind):
    path = save(take_tensors(gpt2), gpt2, kind)
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    assert f"{path} is a Git LFS pointer" in refusal(gpt2)


def test_a_missing_shard_is_named(gpt2):
    (path := save(take_tensors(gpt2), gpt2, "safetensors", shards=3)).unlink()
    assert f"lacks the file {path.name}" in refusal(gpt2)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (None, "lacks the tensor lm_head.weight"),
        (lambda t: t[1:], "shape [519, 64], but its config calls for [520, 64]"),
        (lambda t: t.to(torch.int8), "stores lm_head.weight as I8"),
    ],
)
def test_a_missing_or_unfit_tensor_is_named(llama, change, expected):
    with edited_tensors(llama) as tensors:
        head = tensors.pop("lm_head.weight")
        tensors |= {"lm_head.weight": change(head)} if change else {}
    assert expected in refusal(llama)


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_a_pickle_runs_no_code(gpt2, tmp_path, kind):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save(take_tensors(gpt2) | {"extra": MakesFolder()}, gpt2, kind)
    assert "only tensors are loaded" in refusal(gpt2)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("removed", "added", "expected"),
    [
        ("config.json", "README.md", "has no config.json or config.ini"),
        ("config.json", "adapter_config.json", "it is an adapter"),
        ("config.json", "config.json", "config.json is not valid JSON"),
        ("model.safetensors", "model.gguf", "model.gguf is truncated or damaged"),
        ("model.safetensors", "tf_model.h5", "has no model.safetensors or pytorch_model.bin"),
    ],
)
def test_a_folder_of_something_else_is_explained(llama, removed, added, expected):
    (llama / removed).unlink()
    (llama / added).touch()
    assert expected in refusal(llama)
