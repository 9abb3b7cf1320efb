"""The CPU kernels agree with the reference, and their bits depend on neither batch nor threads."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import Tensor

from ftcluster.errors import UserError
from ftcluster.formats import ROUNDED
from ftops.cases import CASES
from ftops.check import check
from ftops.cpu import CpuOps
from ftops.matrix import Rows, dequantise
from ftops.ops import Examples, Scoring
from ftops.samples import FORMATS, random_quantised
from ftops.scenarios import Inputs, Sequences
from ftops.tape import UnknownTensor
from tests.support.cluster import wait_for

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
OPS = sorted({case.op for case in CASES})


@pytest.mark.parametrize("op", OPS)
def test_every_case_matches_the_reference_with_the_same_bits_on_any_threads(ops, op):
    threaded = CpuOps(3, isa=ops.name)
    for case in [case for case in CASES if case.op == op]:
        try:
            case.verify(ops)
        except AssertionError as error:
            pytest.fail(f"{case.name}: {error}")
        assert torch.equal(case.run(threaded), case.run(ops)), case.name


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_linear_is_the_same_in_any_batch(ops, dtype, int8):
    given = Inputs(ops, dtype)
    matrix = given.pack(given.host(2 * 83, 700), given.host(2 * 83), gated=True, int8=int8)
    x = given.floats(131, 700) * torch.logspace(-2, 2, 131)[:, None]
    whole = ops.linear(x, matrix, torch.float32, "silu")
    for size in (1, 2, 5, 7, 16, 50):
        parts = [ops.linear(rows, matrix, torch.float32, "silu") for rows in x.split(size)]
        assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_few_rows_times_many_panels_are_the_same_as_in_a_large_batch(ops, threads, int8):
    """A few rows take their panels in runs. These are several runs, the last of them short."""
    given, outputs = Inputs(ops, torch.bfloat16), 13_001
    matrix = given.pack(given.host(outputs, 70), given.host(outputs), int8=int8)
    x, residual = given.floats(20, 70), given.floats(20, outputs)
    whole = ops.linear(x, matrix, torch.float32, None, residual)
    threaded = CpuOps(threads, isa=ops.name)
    for rows in range(7):
        few = threaded.linear(x[:rows], matrix, torch.float32, None, residual[:rows])
        assert torch.equal(few, whole[:rows])


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_of_quantised_linear_is_the_same_in_any_batch_and_near_the_exact_one(ops, format):
    given, source = Inputs(ops, torch.bfloat16), random_quantised(format, 2 * 83, 768)
    gated, plain = (ops.pack([Rows(source)], torch.bfloat16, gated=each) for each in (True, False))
    x = given.floats(101, 768) * torch.logspace(-2, 2, 101)[:, None]
    whole = ops.linear(x, gated, torch.float32, "silu")
    for size in (*range(1, 14), 50):
        parts = [ops.linear(rows, gated, torch.float32, "silu") for rows in x.split(size)]
        assert torch.equal(torch.cat(parts), whole)

    exact = x @ dequantise(source).T
    errors = (ops.linear(x, plain, torch.float32) - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.mean() < 0.008  # rounding 256 normal values to int8 errs by 0.7%
    x[1, 700] = torch.nan
    assert ops.linear(x[:3], plain, torch.float32).isnan().sum(1).tolist() == [0, 2 * 83, 0]


@pytest.mark.parametrize("inputs", [96, 576, 600])
@pytest.mark.parametrize("format", ROUNDED)
def test_a_row_that_ends_within_a_block_is_the_same_in_any_batch(ops, format, inputs):
    given = Inputs(ops, torch.bfloat16)
    source = ops.round_to(ROUNDED[format], given.host(83, inputs).bfloat16() + 1)
    matrix, x = ops.pack([Rows(source)], torch.bfloat16), given.floats(30, inputs)
    whole = ops.linear(x, matrix, torch.float32)
    for size in range(1, 14):
        parts = [ops.linear(rows, matrix, torch.float32) for rows in x.split(size)]
        assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_is_the_same_for_a_prompt_its_chunks_and_single_tokens(ops, dtype, window):
    given, length, heads = Inputs(ops, dtype), 600, 6
    sequences = Sequences(given, [length], kv_heads=2, head_size=40)
    qkv, slopes = given.activations(length, (heads + 4) * 40), given.floats(heads).abs() / 50

    def attend(chunk):
        sequences.cache.fill_(torch.nan)
        results = []
        for start in range(0, length, chunk):
            rows = qkv[start : start + chunk]
            paging = sequences.paging([(start, len(rows))])
            query = ops.rotate_and_store(rows, sequences.cache, paging.slots, None)
            results.append(ops.attend(query, sequences.cache, paging, Scoring(0.3, window, slopes)))
        return torch.cat(results)

    whole = attend(length)
    for chunk in (1, 7, 257):
        assert torch.equal(attend(chunk), whole)


def test_int8_bears_the_outlier_channels_of_real_models(ops):
    given = Inputs(ops, torch.bfloat16)
    weight, x = given.host(256, 512), given.floats(8, 512)
    weight[:, 3], x[:, 3] = 0.5 + weight[:, 3] / 300, 2000
    exact = x.double() @ weight.double().T
    matrix = given.pack(weight, int8=True)
    error = ops.linear(x, matrix, torch.float32) - exact
    assert error.std() < 0.02 * exact.std(1).mean()
    assert matrix.pieces[0].data.nbytes < 0.53 * 2 * weight.numel()


def awkward_weights(given, kind):
    weight = (given.host(150, 1100) / 30).bfloat16()
    if kind == "pruned":
        weight[:, ::2] = 0
    if kind == "outliers":
        weight.view(-1)[::997] *= torch.logspace(-25, 25, 166).bfloat16()
    if kind == "every exponent":
        weight *= 2.0 ** (given.integers(200, 150, 1100) - 100)
    if kind in ("tiny", "huge"):
        weight = (weight.sign() + weight) * 2.0 ** (-120 if kind == "tiny" else 126)
    return weight


@pytest.mark.parametrize("kind", ["normal", "pruned", "outliers", "every exponent", "tiny", "huge"])
def test_bfloat16_weights_keep_every_bit_however_they_are_spread(ops, kind):
    given = Inputs(ops, torch.bfloat16)
    weight = awkward_weights(given, kind)
    matrix = given.pack(weight)
    assert torch.equal(ops.embed(matrix, given.indices(range(150))), weight.float())
    for size in (1, 11, 200):  # one tile decodes, two do, and one does for many
        picked = [ops.linear(x, matrix, torch.float32) for x in torch.eye(1100).split(size)]
        assert torch.equal(torch.cat(picked).T, weight.float())


def test_bfloat16_weights_take_twelve_bits_with_avx512_and_never_much_over_sixteen(ops):
    given = Inputs(ops, torch.bfloat16)
    weight = (given.host(512, 1024) / 30).bfloat16()
    scattered = weight * 2.0 ** (given.integers(200, 512, 1024) - 100)

    def bits(weight):
        return 8 * given.pack(weight).pieces[0].data.nbytes / weight.numel()

    assert bits(weight) < (12.15 if ops.name == "avx512" else 16.01)
    assert bits(scattered) < 16.02


def test_arguments_that_would_reach_outside_a_buffer_are_refused(ops):
    given = Inputs(ops, torch.float32)
    matrix = given.pack(given.host(10, 8))
    (piece,) = matrix.pieces
    copied = replace(matrix, pieces=(replace(piece, data=piece.data.clone()),))
    sequences = Sequences(given, [3], kv_heads=1, head_size=8)
    cache, paging, query = sequences.cache, sequences.paging([(0, 3)]), given.floats(3, 1, 8)

    def attend(**changes):
        return ops.attend(query, cache, paging._replace(**changes), Scoring(1.0))

    for complaint, call in {
        "ids holds 10": lambda: ops.embed(matrix, given.indices([10])),
        "the very tensor": lambda: ops.embed(copied, given.indices([0])),
        "x must have shape": lambda: ops.linear(given.floats(2, 9), matrix, torch.float32),
        "x must be contiguous": lambda: ops.linear(given.floats(8, 2).T, matrix, torch.float32),
        "ids holds 8": lambda: ops.logprobs(given.floats(2, 8), given.indices([0, 8])),
        "values must have shape": lambda: ops.recall(
            *(given.floats(1, size) for size in (8, 4, 3)),
            Examples(given.floats(3, 4), given.floats(2, 8), floor=0, gain=1),
        ),
        "slots holds -1": lambda: ops.rotate_and_store(
            given.floats(1, 24), cache, given.indices([-1]), None
        ),
        "block_tables holds 2": lambda: attend(block_tables=paging.block_tables + 1),
        "visible holds 17": lambda: attend(visible=paging.visible + 16),
        "row_starts must rise": lambda: attend(row_starts=given.indices([0, 4])),
    }.items():
        with pytest.raises(ValueError, match=complaint):
            call()


def test_a_worker_will_not_serve_on_a_kernel_that_is_slightly_wrong():
    class Skewed(CpuOps):
        def attend(self, query, cache, paging, scoring, value_size=0):
            skewed = scoring._replace(scale=1.01 * scoring.scale)
            return super().attend(query, cache, paging, skewed, value_size)

    check(CpuOps(1))
    with pytest.raises(UserError, match="gives wrong results"):
        check(Skewed(1))


def test_an_unknown_instruction_set_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("FT_KERNELS", "avx9")
    with pytest.raises(UserError, match=r"no 'avx9' kernels: .* portable"):
        CpuOps(1)


def test_a_tape_gives_the_bits_of_its_function_on_any_number_of_tokens(ops):
    given = Inputs(ops, torch.bfloat16)
    matrices = [given.pack(given.host(96, 96) / 10) for _ in range(9)]

    def function(x, between):
        for matrix in matrices:
            x = between(ops.linear(x, matrix, torch.float32, "silu", residual=x))
        return x

    first = given.floats(5, 96)
    with ops.recording([first]) as tape:
        recorded = function(first, tape.noting(Tensor.neg_))
    tape.finish(recorded)
    inputs = [given.floats(tokens, 96) for tokens in (1, 5, 5, 130)]
    results = [tape.replay([x]) for x in inputs]  # none may overwrite an earlier one
    for x, result in zip([first, *inputs], [recorded, *results], strict=True):
        assert torch.equal(result, function(x, Tensor.neg_))


@pytest.mark.parametrize("made", ["outside an op", "as a view", "before"])
def test_a_tape_refuses_a_tensor_that_it_would_take_for_a_constant(ops, made):
    given = Inputs(ops, torch.float32)
    matrix, x = given.pack(given.host(8, 8)), given.floats(4, 8)
    unknown = {"outside an op": 2 * x, "as a view": x[:2], "before": given.floats(4, 8)}[made]
    with ops.recording([x]):
        ops.linear(ops.constant(unknown), matrix, torch.float32)
        with pytest.raises(UnknownTensor, match="no input, no op's result and no constant"):
            ops.linear(unknown, matrix, torch.float32)


def test_only_pinned_cores_are_kept_awake_and_only_while_kernels_run():
    def keepers():
        threads = [int(each.name) for each in Path("/proc/self/task").iterdir()]
        return [each for each in threads if os.sched_getscheduler(each) == os.SCHED_IDLE]

    def state(thread):
        return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")[2][0]

    def run(ops):
        with ThreadPoolExecutor(1) as aside:  # or this thread would stay pinned
            aside.submit(ops.log_sum_exp, torch.ones(1, 8)).result()

    core = max(os.sched_getaffinity(0))
    unpinned, pinned = CpuOps(2), CpuOps(1, [core])
    run(unpinned)
    [keeper] = wait_for(keepers)
    assert os.sched_getaffinity(keeper) == {core}
    wait_for(lambda: run(pinned) or state(keeper) == "R")
    wait_for(lambda: state(keeper) == "S")
    pinned = None
    wait_for(lambda: not Path(f"/proc/self/task/{keeper}").exists())
