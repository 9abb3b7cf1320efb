"""A worker times the kernels on its card, whose clock here runs as each test says."""

import json
import logging

import pytest
import torch

from ftops import cuda, cuda_attention, cuda_prompts
from ftops.cuda import CudaOps
from ftops.cuda_device import Recorder
from ftops.scenarios import Inputs
from tests.support.checkpoints import reference_greedy, tiny_checkpoint
from tests.support.local_model import LocalModel

pytestmark = pytest.mark.slow

PROMPT = list(range(40, 61))


@pytest.fixture(autouse=True)
def small_trials(monkeypatch):
    monkeypatch.setattr(cuda, "_TUNING_S", 1e6)  # the emulator takes its time
    monkeypatch.setattr(cuda_attention, "CONTEXTS", (512,))
    monkeypatch.setitem(cuda_attention._BY_TOKENS, 32, (1, cuda_attention._BY_TOKENS[32][1]))
    monkeypatch.setattr(cuda_prompts, "_TRIAL_PAST", 16)


def favour(card, kernel, *last_arguments):
    """Makes launches of a kernel that end in these arguments quick, and all others slow."""

    def milliseconds(name, arguments):
        ending = arguments[len(arguments) - len(last_arguments) :]
        return 6.0 if name == kernel and ending == last_arguments else 20.0

    card.milliseconds = milliseconds


def load(cache_dir, tokens=16):
    """Warms up on one int8 matrix, and returns a step of it."""
    ops = CudaOps(0, cache_dir)
    given = Inputs(ops, torch.float16)
    matrix, x = given.pack(given.host(32, 64), int8=True), given.activations(tokens, 64)

    def step():
        return ops.linear(x, matrix, torch.float16)

    ops.warm_up(step)
    return step


def launched(card, step):
    card.launches.clear()
    step()
    return [(name, arguments[-1]) for name, arguments in card.launches]


@pytest.mark.parametrize(
    ("tokens", "kernel", "shape"),
    [(16, "linear", 8), (16, "linear", 32), (128, "linear", 32), (128, "tiled_linear", 128)],
)
def test_the_fastest_kernel_and_launch_shape_serve(card, tmp_path, tokens, kernel, shape):
    favour(card, kernel, shape)
    assert launched(card, load(tmp_path, tokens)) == [(kernel, shape)]


def test_choices_are_kept_for_the_same_card_and_build(card, tmp_path):
    favour(card, "linear", 8)
    load(tmp_path)
    favour(card, "linear", 32)
    card.timings = 0
    assert launched(card, load(tmp_path)) == [("linear", 8)]
    assert card.timings == 0

    card.properties.name = "Another"
    assert launched(card, load(tmp_path)) == [("linear", 32)]
    favour(card, "linear", 8)
    card.library = tmp_path / "rebuilt.so"
    card.library.write_text("other code")
    assert launched(card, load(tmp_path)) == [("linear", 8)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2].encode(),
        lambda text: b"\xff\xfe\x00\xd8",
        lambda text: b"[1]",
        lambda text: b'{"choices": 7}',
        lambda text: text.replace('"few_rows/8"', '"few_rows/16"').encode(),  # not for int8
        lambda text: text.replace('"few_rows/8"', "[null]").encode(),
    ],
)
def test_a_damaged_cache_is_made_anew(card, tmp_path, damage):
    favour(card, "linear", 8)
    load(tmp_path)
    (file,) = (tmp_path / "tuning").iterdir()
    whole = file.read_text()
    file.write_bytes(damage(whole))
    assert launched(card, load(tmp_path)) == [("linear", 8)]
    assert json.loads(file.read_text()) == json.loads(whole)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(card, tmp_path, caplog):
    favour(card, "linear", 8)
    (tmp_path / "tuning").touch()
    assert launched(card, load(tmp_path)) == [("linear", 8)]
    assert "--cache-dir" in caplog.text


def test_timing_ends_when_its_time_is_up_and_goes_on_at_the_next_load(card, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "_TUNING_S", 1e-9)
    favour(card, "linear", 8)
    assert launched(card, load(tmp_path)) == [("linear", 32)]  # only steps of 8 were timed
    assert launched(card, load(tmp_path)) == [("linear", 8)]


def test_a_variant_that_cannot_be_launched_loses(card, tmp_path, caplog):
    def milliseconds(name, arguments):
        if (name, arguments[-1]) == ("linear", 32):
            raise RuntimeError("too many resources requested for launch")
        return 6.0

    card.milliseconds = milliseconds
    assert launched(card, load(tmp_path)) == [("linear", 8)]
    assert "too many resources" in caplog.text


def test_with_no_memory_for_timing_the_best_guess_serves(card, tmp_path):
    favour(card, "linear", 8)
    card.largest_allocation = 3000
    assert launched(card, load(tmp_path)) == [("linear", 32)]


def test_nothing_is_timed_in_a_capture_or_outside_the_warm_up(card, tmp_path):
    ops = CudaOps(0, tmp_path)
    given = Inputs(ops, torch.float16)
    matrix, x = given.pack(given.host(32, 64)), given.activations(16, 64)

    def step():
        ops.linear(x, matrix, torch.float16)

    step()
    ops.warm_up(lambda: Recorder(ops.gpu).record(lambda: card.capture and step()))
    assert card.timings == 0
    ops.warm_up(step)
    assert card.timings > 0


def test_a_model_is_timed_as_it_loads_and_gives_the_same_tokens(card, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    favour(card, "attend", 512, False)
    folder = tiny_checkpoint("mixtral", tmp_path, head_dim=16)
    ops = CudaOps(0, tmp_path / "cache")
    model = LocalModel(folder, ops, max_context=32, dtype="float16")
    assert "timed the kernels" in caplog.text

    choices = ops.tuner.choices
    assert {key.split()[0] for key in choices} == {"linear", "experts", "attention"}
    assert {choices[key] for key in choices if "keys" in key} == {"flash/512"}
    card.timings = 0
    assert model.greedy(PROMPT, 5)[0] == reference_greedy(folder, PROMPT, 5)[0]
    assert card.timings == 0
