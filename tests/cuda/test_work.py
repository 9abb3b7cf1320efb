"""How much the kernels read and how their work is divided, which needs no card to be counted."""

import ctypes
from array import array

import pytest
import torch

from ftcluster.steps import Row
from ftops import cuda_products, cuda_prompts, scenarios
from ftops.cases import Case
from ftops.cuda import CudaOps
from ftops.matrix import Rows
from ftops.ops import Scoring
from ftops.scenarios import Inputs, Sequences
from ftworker.model import graphs
from tests.support.checkpoints import reference_greedy, tiny_checkpoint
from tests.support.local_model import LocalModel

pytestmark = pytest.mark.slow


@pytest.fixture
def given(card):
    return Inputs(CudaOps(0), torch.float16)


def streamed(card, run):
    count = ctypes.c_uint64.in_dll(ctypes.CDLL(card.library), "bytes_streamed")
    count.value = 0
    run()
    return count.value


def launches(card, kernel):
    return [arguments for name, arguments in card.launches if name == kernel]


def splits(card):
    """Of the latest attention: how many its grid had, and how many had keys for each query."""
    _, _, log_sums, *_ = launches(card, "attend")[-1]
    return (1, None) if log_sums is None else (log_sums.shape[1], log_sums.isfinite().sum(1))


def attend(given, rows, heads=1):
    sequences = Sequences(given, [sum(row) for row in rows], 1, 8)
    sequences.cache.zero_()
    paging = sequences.paging(rows)
    query = given.activations(len(paging.positions), heads, 8)
    given.ops.attend(query, sequences.cache, paging, Scoring(1.0))


@pytest.mark.parametrize(("format", "bits"), [("float16", 16), ("int8", 8), ("Q4_K", 5.25)])
@pytest.mark.parametrize("tokens", [1, 2, 5, 8])
def test_up_to_eight_tokens_read_each_weight_once(card, given, format, bits, tokens):
    """Q4_K's headers have 0.625 bits for each weight, and are read with both of their slabs."""
    matrix = given.ops.pack([Rows(scenarios.source(given, format, 64, 512))], given.dtype)
    x = given.activations(tokens, 512)
    assert streamed(card, lambda: given.ops.linear(x, matrix, x.dtype)) == 64 * 512 * bits // 8


@pytest.mark.parametrize("tokens", [1, 2, 5, 8])
def test_a_row_with_drafts_reads_its_keys_once_in_as_many_splits(card, given, tokens):
    read = streamed(card, lambda: attend(given, [(1024 - tokens, tokens)], heads=8))
    keys_and_values, queries = 2 * 1024 * 8 * 2, tokens * 8 * 8 * 2
    assert splits(card)[0] == 8
    assert read == keys_and_values + 8 * queries


def test_a_long_row_among_short_ones_is_split_and_they_are_not(card, given):
    attend(given, [(31_999, 1)] + 63 * [(40, 1)])
    assert splits(card)[1].tolist() == [16] + 63 * [1]


def test_a_lone_short_row_is_not_split(card, given):
    attend(given, [(100, 1)])
    assert splits(card)[0] == 1


def test_a_step_replays_the_graph_for_its_longest_row(card, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_SIZES", (1,))
    monkeypatch.setattr(graphs, "CONTEXTS", (128, 256))
    folder = tiny_checkpoint("llama", tmp_path)
    model = LocalModel(folder, CudaOps(0), max_context=400, dtype="float16")
    for blocks, expected in ((1, 1), (8, 1), (9, 2), (17, 4)):
        card.replays = 0
        row = Row(0, 0, array("i", [5]), array("i", range(blocks)))
        model.runners[0].forward([row], None)
        assert (card.replays, splits(card)[0]) == (1, expected)


def test_a_prompt_goes_through_torchs_attention(card, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_SIZES", (1,))
    folder, prompt = tiny_checkpoint("llama", tmp_path), list(range(40, 170))
    model = LocalModel(folder, CudaOps(0), max_context=144, dtype="float16")
    card.launches.clear()
    assert model.greedy(prompt, 3)[0] == reference_greedy(folder, prompt, 3)[0]
    assert {len(out) for out, *_ in launches(card, "attend")} == {1}


def test_keys_are_gathered_a_few_heads_at_a_time(card, monkeypatch):
    monkeypatch.setattr(cuda_prompts, "_GATHER_BYTES", 40_000)
    settings = {"rows": [(3, 1), (20, 130)], "heads": 6, "kv_heads": 3, "head_size": 24}
    Case(scenarios.attend, torch.float16, settings, small=False).verify(CudaOps(0))
    assert [len(out) for out, *_ in launches(card, "attend")] == [1]


def test_int8_needs_no_copy_of_its_weights_for_a_prompt(card, given):
    matrix, x = given.pack(given.host(128, 512), int8=True), given.activations(100, 512)
    card.largest_allocation = 100 * 128 * 2  # the result
    given.ops.linear(x, matrix, x.dtype)


@pytest.mark.parametrize("format", ["int8", "Q4_K"])
def test_cublas_is_given_narrow_weights_a_band_at_a_time(card, monkeypatch, format):
    monkeypatch.setattr(cuda_products, "_BAND_VALUES", 256 * 256)
    ops, settings = CudaOps(0), {"formats": format, "tokens": 3, "outputs": 600, "inputs": 256}
    with ops.tuner.forcing(cuda_products.CUBLAS):
        Case(scenarios.linear_quantised, torch.bfloat16, settings, small=False).verify(ops)
    bands = launches(card, "dequantize") + launches(card, "expand")
    assert [len(weights) for weights, *_ in bands] == [256, 256, 88]
