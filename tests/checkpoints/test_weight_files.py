"""Folders that were saved over, merged into, or could otherwise mean two sets of weights."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load, save_file

from ftcluster.errors import UserError
from ftcoord.checkpoints.contents import read_contents
from ftcoord.checkpoints.hub import open_repository
from tests.checkpoints.support import PROMPT, assert_close, edit_json, refusal
from tests.checkpoints.test_formats import save, take_tensors
from tests.support.checkpoints import open_model, reference_greedy, tiny_checkpoint
from tests.support.local_model import LocalModel

INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


@pytest.fixture
def assert_serves(ops):
    def check(folder, meant):
        assert_close(LocalModel(folder, ops).greedy(PROMPT, 4), reference_greedy(meant, PROMPT, 4))

    return check


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("tuned"), seed=1)


def save_over(folder, source, **options):
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(folder, **options)


def shard(folder, kind="safetensors"):
    """Returns the index, the shard that holds NORM, and the others."""
    save(take_tensors(folder), folder, kind, shards=3)
    [index] = folder.glob("*.index.json")
    shard_of = json.loads(index.read_text())["weight_map"]
    others = sorted(set(shard_of.values()) - {shard_of[NORM]})
    return index, folder / shard_of[NORM], [folder / name for name in others]


def add_norm(path, value):
    if path.suffix == ".bin":
        torch.save(torch.load(path) | {NORM: value}, path)
    else:
        save_file(load(path.read_bytes()) | {NORM: value}, path)


def reindex(index, shard_of_norm):
    shard_of = json.loads(index.read_text())["weight_map"] | {NORM: shard_of_norm}
    edit_json(index, weight_map={name: file for name, file in shard_of.items() if file})


@pytest.mark.parametrize("kind", ["safetensors", "zip"])
@pytest.mark.parametrize("home", range(3))
def test_the_index_says_which_copy_counts(llama, tiny_llama, assert_serves, kind, home):
    right = load((llama / "model.safetensors").read_bytes())[NORM]
    index, own, others = shard(llama, kind)
    shards = sorted([own, *others])
    for number, path in enumerate(shards):
        add_norm(path, right if number == home else -right)
    reindex(index, shards[home].name)
    assert_serves(llama, tiny_llama)


def test_copies_that_the_index_does_not_tell_apart_must_agree(llama, tiny_llama, assert_serves):
    index, own, [other, _] = shard(llama)
    reindex(index, None)
    add_norm(other, right := load(own.read_bytes())[NORM])
    assert_serves(llama, tiny_llama)
    add_norm(other, -right)
    error = refusal(llama)
    assert all(name in error for name in (own.name, other.name, NORM))


def test_a_tensor_that_is_not_where_the_index_says_is_reported(llama, caplog):
    index, own, [other, _] = shard(llama)
    reindex(index, other.name)
    open_model(llama)
    assert f"puts {NORM} in {other.name}, but it is in {own.name}" in caplog.text


def test_shards_saved_over_a_whole_file_clash_with_it(llama, tiny_llama, tuned, assert_serves):
    save_over(llama, tiny_llama, max_shard_size="400KB")
    assert_serves(llama, tiny_llama)
    save_over(llama, tuned, max_shard_size="400KB")
    assert f"both model.safetensors and the shards of {INDEX}" in refusal(llama)
    (llama / "model.safetensors").unlink()
    assert_serves(llama, tuned)


def test_a_whole_file_saved_over_shards_replaces_them(llama, tuned, assert_serves):
    shard(llama)
    save_over(llama, tuned)
    assert (llama / INDEX).exists()
    assert_serves(llama, tuned)


@pytest.mark.slow
def test_a_clash_on_the_hub_is_reported_and_costs_no_download(hub, llama, tuned):
    save_over(llama, tuned, max_shard_size="400KB")
    hub.publish(llama)
    assert f"both model.safetensors and the shards of {INDEX}" in hub.fetch()
    assert hub.weight_downloads() == {"model.safetensors": 1}


def test_the_config_may_name_the_weights(llama, tuned, assert_serves):
    shutil.copy(tuned / "model.safetensors", llama / "tuned.safetensors")
    edit_json(llama / "config.json", transformers_weights="tuned.safetensors")
    assert reference_greedy(llama, PROMPT, 4) == reference_greedy(tuned, PROMPT, 4)
    assert_serves(llama, tuned)


def test_a_shard_with_nothing_wanted_is_neither_needed_nor_read(llama):
    index, own, others = shard(llama)
    shard_of = json.loads(index.read_text())["weight_map"]
    wanted = {name for name, file in shard_of.items() if file != own.name}
    add_norm(others[0], torch.zeros(64))
    own.unlink()
    repository = open_repository(str(llama), "main", print)
    contents = read_contents(repository, wanted.__contains__)
    assert [file.path for file in contents.files] == list(map(str, others))
    assert set(contents.names()) == wanted
    with pytest.raises(UserError, match=f"lacks the file {own.name}"):
        read_contents(repository)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_pefts_merge_with_new_tokens(tmp_path, assert_serves, caplog, tied):
    import peft

    base = tiny_checkpoint("llama", tmp_path / "base", tie_word_embeddings=tied)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(528, mean_resizing=False)
    lora = peft.LoraConfig(
        target_modules=["q_proj", "down_proj"],
        modules_to_save=["embed_tokens", "lm_head"],
        init_lora_weights=False,
    )
    model = peft.get_peft_model(model, lora)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(base)
    open_model(base)
    assert "has an adapter (adapter_config.json) beside model.safetensors" in caplog.text

    model.merge_and_unload().save_pretrained(merged := tmp_path / "merged", max_shard_size="400KB")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(merged)
    assert_serves(merged, merged)
    checkpoint = open_model(merged)
    assert checkpoint.tokenizer.encode("a<|done|>") == tokenizer.encode("a<|done|>")
    assert tokenizer.eos_token_id in checkpoint.end_ids
