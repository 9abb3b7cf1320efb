"""Whole models on the emulated card, through the padding and buffers of graph replay."""

import random
from array import array
from functools import partial

import pytest
import torch

from ftcluster.errors import UserError
from ftcluster.sampling import Sampling
from ftcluster.shards import Role
from ftcluster.steps import Row, SequenceStart
from ftops.cuda import CudaOps
from ftops.reference import ReferenceOps
from ftworker.device import open_device
from ftworker.history import History
from ftworker.model import graphs
from ftworker.model.runner import Alone, Runner
from tests.support.checkpoints import open_model, reference_greedy, tiny_checkpoint
from tests.support.local_model import LocalModel, load_decoder

pytestmark = pytest.mark.slow

PROMPT = list(range(40, 61))
LAYERS = 4


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


def make_runner(model, ops, *, blocks=40, role=None, ranks=None, step_tokens=24):
    decoder = load_decoder(open_model(model), ops, role or Role(range(LAYERS)))
    limits = {"step_tokens": step_tokens, "step_rows": 6, "max_context": 96}
    return Runner(decoder, blocks=blocks, ranks=ranks or Alone(), slots=7, **limits)


def greedy_step(runner, tokens, computed):
    row = Row(0, computed, array("i", tokens[computed:]), array("i", [1, 0]), 1)
    history = History(SequenceStart(0, array("i", tokens), len(PROMPT), Sampling()))
    return row, partial(runner.sample, [row], None, {0: history})


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [
        ("gpt2", "float32", 1e-3),
        ("gptj", "float32", 1e-3),
        ("llama", "float16", 0.03),
        ("bloom", "float16", 0.03),
        ("mistral", "float16", 0.03),
        ("qwen3", "float16", 0.03),
        ("gemma4_text", "float16", 0.03),
        ("qwen3_5_text", "float16", 0.03),
    ],
)
def test_two_stages_give_the_tokens_of_transformers(card, tmp_path, family, dtype, tolerance):
    folder = tiny_checkpoint(family, tmp_path)
    model = LocalModel(folder, CudaOps(0), stages=2, max_context=32, dtype=dtype)
    card.replays = card.synchronisations = 0
    tokens, logprobs = model.greedy(PROMPT, 10)

    expected_tokens, expected_logprobs = reference_greedy(folder, PROMPT, 10)
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=tolerance)
    assert card.replays == card.synchronisations == 2 * 10


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_any_mix_of_rows_gives_the_tokens_of_the_reference(card, tmp_path, monkeypatch, family):
    """Rows come, go and vary in length, so a graph finds other steps' leavings in its buffers."""
    monkeypatch.setattr(graphs, "_SIZES", (1, 2, 4, 8, 16))
    model = tiny_checkpoint(family, tmp_path)
    runners = [make_runner(model, ops, blocks=42) for ops in (CudaOps(0), ReferenceOps())]
    rng = random.Random(0)
    settings = [
        {"sampling": Sampling()},
        {"sampling": Sampling(temperature=1.0, seed=1), "top": 3},
        {"sampling": Sampling(temperature=0.7, top_k=20, top_p=0.8, seed=2)},
        {"sampling": Sampling(repetition_penalty=1.5, logit_bias=((7, 2.0),)), "branches": 4},
        {"sampling": Sampling(temperature=2.0, min_p=0.1, frequency_penalty=1.0, seed=3)},
        {"sampling": Sampling(), "top": 1},
    ]
    texts = [array("i", rng.choices(range(500), k=96)) for _ in settings]
    histories = {s: History(SequenceStart(s, texts[s], 9, **settings[s])) for s in range(6)}
    blocks = [array("i", range(s, 36, 6)) for s in range(6)]
    unused = list(range(36, 42))
    computed, replayed = [0] * 6, set()

    for step in range(40):
        rows = []
        for s in rng.sample(range(6), rng.randint(1, 6)):
            if tokens := texts[s][computed[s] : computed[s] + rng.choice([1, 1, 1, 2, 4, 4])]:
                owned = blocks[s][: (computed[s] + len(tokens) + 15) // 16]
                rows.append(Row(s, computed[s], tokens, owned, rng.randint(0, len(tokens)), slot=s))
                computed[s] += len(tokens)
        card.replays = card.synchronisations = 0
        actual, expected = (runner.sample(rows, None, histories) for runner in runners)
        assert flatten(actual) == pytest.approx(flatten(expected), abs=1e-3)
        assert card.synchronisations == 1
        replayed.add(card.replays)

        if step % 5 == 4:  # a sequence's first block moves, as a beam's does
            s = rng.randrange(6)
            unused.append(blocks[s][0])
            blocks[s][0] = unused.pop(0)
            for runner in runners:
                runner.copy_blocks([(unused[-1], blocks[s][0])])
    assert replayed == {0, 1}, "some steps must be too large for a graph"


def flatten(value):
    nested = isinstance(value, list | tuple)
    return [number for item in value for number in flatten(item)] if nested else [value]


def test_a_worker_takes_the_gpu_proves_it_and_offers_most_of_its_memory(card):
    threads, card.free_bytes = torch.get_num_threads(), 1000
    device = open_device(gpu=None, cpu=False, threads=None, memory=None)
    torch.set_num_threads(threads)
    assert (device.label, device.offer.kernels, device.offer.card) == ("gpu0", "sm_90", "GPU-0")
    assert (device.offer.shared_memory, device.offer.memory_bytes) == ("GPU-0", 900)


@pytest.fixture
def block_bytes(llama):
    return LAYERS * open_model(llama).spec.layers[0].mixer.block_bytes("float32", 1)


def assert_serves(runner, llama):
    _, sample = greedy_step(runner, PROMPT, 0)
    assert [sample()[0].token] == reference_greedy(llama, PROMPT, 1)[0]


def test_capacity_is_what_was_asked_for_or_what_is_free(card, llama, block_bytes):
    assert make_runner(llama, CudaOps(0), blocks=500).blocks == 500
    card.free_bytes = 769 << 20  # one MiB more than is kept back
    runner = make_runner(llama, CudaOps(0), blocks=500)
    assert runner.blocks == (1 << 20) // block_bytes
    assert_serves(runner, llama)


def test_capacity_shrinks_when_memory_that_looked_free_is_not(card, llama, block_bytes):
    card.largest_allocation = 300 * block_bytes // LAYERS
    runner = make_runner(llama, CudaOps(0), blocks=500)
    assert 100 < runner.blocks < 300
    assert_serves(runner, llama)


def test_a_full_card_is_an_error_that_names_the_cure(card, llama):
    card.free_bytes = 1 << 20
    with pytest.raises(UserError, match=r"no memory left for a KV cache.*add a worker"):
        make_runner(llama, CudaOps(0))
    card.largest_allocation = 1000
    with pytest.raises(UserError, match=r"out of memory for its weights.*add a worker"):
        make_runner(llama, CudaOps(0))
