"""The kernels' own source, run on the CPU."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from ftops.cases import CASES
from ftops.cuda import CudaOps
from ftops.matrix import Rows, dequantise
from ftops.samples import random_quantised
from ftops.scenarios import Inputs
from tests.cuda.build import ROOT, sanitizer_environment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sanitized_library(builder):
    return builder.sanitized()


def verify(library, *op):
    command = [sys.executable, "-m", "tests.cuda.verify", library, *op]
    return subprocess.run(
        command, cwd=ROOT, env=sanitizer_environment(), capture_output=True, text=True
    )


def test_every_case_passes_under_the_sanitizers_in_shuffled_order(sanitized_library):
    result = verify(sanitized_library)
    ran = result.stdout.splitlines()
    assert result.returncode == 0, f"{ran[-1:]}\n{result.stderr}"
    assert set(ran) == {case.name for case in CASES}


# The op, the file to compile, the file to change, the change, and what must be reported.
FAULTS = {
    "no barrier before a read": (
        "linear", "linear.cu", "few_rows.cuh", "__syncthreads();", "", "values differ",
    ),
    "no barrier before an overwrite": (
        "attend", "attention.cu", "flash_attention.cuh",
        "__syncthreads();  // the values are used up", "", "values differ",
    ),
    "a copy that is not awaited": (
        "attend", "attention.cu", "flash_attention.cuh",
        "AwaitCopies<1>();\n    __syncthreads();  // the keys",
        "AwaitCopies<2>();\n    __syncthreads();  // the keys", "values differ",
    ),
    "no wait for another lane's copy": (
        "linear_quantised", "quantised.cu", "quantised.cu",
        "__syncwarp();", "", "values differ",
    ),
    "a read past the end whose value is unused": (
        "top_k", "sampling.cu", "sampling.cu",
        "min(first + i * step, size - 1)", "min(first + i * step, size)", "heap-buffer-overflow",
    ),
    "a misaligned vector": (
        "norm", "rows.cu", "rows.cu", "(weight + i)", "(weight + i / 2)", "misaligned address",
    ),
    "shared memory that was not asked for": (
        "attend", "attention.cu", "common.cuh",
        "shared_bytes > 48 * 1024", "false", "more shared memory than the kernel was allowed",
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(builder, sanitized_library, fault):
    op, *change, report = FAULTS[fault]
    result = verify(builder.planted(fault.replace(" ", "-"), *change), op)
    assert result.returncode != 0
    assert report in result.stderr


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("gated", [False, True])
def test_int8_keeps_a_narrow_channel_that_carries_a_large_activation(card, tokens, gated):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(96, 64, generator=generator) / 8
    x = torch.randn(tokens, 64, generator=generator).half()
    weight[:, 5], x[:, 5] = 0.005 + weight[:, 5] / 500, 400
    expected = x.float() @ weight.T
    expected = expected[:, :48].relu() * expected[:, 48:] if gated else expected

    ops = CudaOps(0)
    matrix = Inputs(ops, torch.float16).pack(weight, gated=gated, int8=True)
    actual = ops.linear(x, matrix, torch.float16, "relu" if gated else None)
    assert (actual - expected).norm() < 0.01 * expected.norm()
    rows = ops.embed(matrix, torch.arange(96, dtype=torch.int32))
    assert ((rows - weight).abs() < 0.03 * weight.std(0)).all()


def test_small_fp8_weights_keep_their_precision_in_float16(card):
    source = random_quantised("fp8", 32, 128)
    source = replace(source, scales=source.scales.clip(3e-7, 3e-7))  # a subnormal of three bits
    x = 100 * torch.randn(2, 128, generator=torch.Generator().manual_seed(0)).half()
    ops, expected = CudaOps(0), x.float() @ dequantise(source).T
    actual = ops.linear(x, ops.pack([Rows(source)], torch.float16), torch.float32)
    assert (actual - expected).norm() < 0.002 * expected.norm()


def test_a_tensor_that_a_kernel_would_misread_is_refused(card):
    ops = CudaOps(0)
    matrix = Inputs(ops, torch.float16).pack(torch.ones(8, 16))
    shifted = torch.ones(17, dtype=torch.float16)[None, 1:]
    with pytest.raises(RuntimeError, match="misaligned"):
        ops.linear(shifted, matrix, torch.float16)
    with pytest.raises(RuntimeError, match="contiguous"):
        ops.log_sum_exp(torch.ones(4, 6).T)
    with pytest.raises(RuntimeError, match="wrong dtype"):
        ops.embed(matrix, torch.zeros(2))
