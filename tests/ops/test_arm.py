"""The kernels for aarch64, cross-compiled and run under qemu."""

import platform
import shutil

import pytest
import torch

from ftops.cases import CASES
from ftops.check import check
from ftops.cpu import CpuOps
from ftops.matrix import Rows
from ftops.samples import FORMATS, random_quantised
from ftops.scenarios import Inputs
from tests.ops.arm.bridge import bridged, build

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(platform.machine() == "aarch64", reason="test_cpu.py runs them natively"),
    pytest.mark.skipif(
        not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64"])),
        reason="needs g++-aarch64-linux-gnu and qemu-user",
    ),
]

GRAVITON_2 = "neoverse-n1"  # with the dot products, and nothing later
GRAVITON_1 = "cortex-a72"  # without


@pytest.fixture(scope="module")
def built():
    for isa in ("neon", "portable"):
        build(isa)


@pytest.fixture
def neon(built):
    with bridged("neon", GRAVITON_2):
        yield CpuOps(1, isa="neon")


@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_every_case_matches_the_reference(neon, op):
    for case in [case for case in CASES if case.op == op]:
        try:
            case.verify(neon)
        except AssertionError as error:
            pytest.fail(f"{case.name}: {error}")


def test_a_row_of_linear_is_the_same_in_any_batch_and_on_any_threads(neon):
    given, threaded = Inputs(neon, torch.bfloat16), CpuOps(3, isa="neon")
    matrices = [given.pack(given.host(37, 512), int8=int8) for int8 in (False, True)]
    matrices += [neon.pack([Rows(random_quantised(f, 37, 512))], torch.bfloat16) for f in FORMATS]
    x = given.floats(15, 512)
    for matrix in matrices:
        whole = neon.linear(x, matrix, torch.float32)
        for size in (1, 2, 4, 5, 6):
            parts = [threaded.linear(rows, matrix, torch.float32) for rows in x.split(size)]
            assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize(("cpu", "isa"), [(GRAVITON_2, "neon"), (GRAVITON_1, "portable")])
def test_a_worker_takes_the_best_kernels_for_its_cpu_and_they_pass_its_check(
    built, cpu, isa, monkeypatch
):
    monkeypatch.delenv("FT_KERNELS", raising=False)
    with bridged(isa, cpu):
        ops = CpuOps(1)
        assert ops.name == isa
        check(ops)
