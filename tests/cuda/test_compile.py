"""The kernels as nvcc compiles them."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cuda.build import KERNELS, ROOT

pytestmark = pytest.mark.slow

ARCHITECTURES = {"80", "86", "89", "90"}


@pytest.fixture(scope="module")
def nvcc():
    if found := os.environ.get("CUDACXX") or shutil.which("nvcc"):
        return found
    from_pypi = "build/nvcc/nvidia/cu13/bin/nvcc"
    subprocess.run(["make", from_pypi], cwd=ROOT, check=True)
    return ROOT / from_pypi


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", sorted(KERNELS.glob("*.cu")), ids=lambda path: path.name)
def test_no_kernel_spills_registers_on_any_architecture(nvcc, source, tmp_path):
    def compile_for(name):
        options = ["-std=c++17", "-O3", "-Werror=all-warnings", "-Xptxas=-v", f"-arch=sm_{name}"]
        command = [nvcc, *options, "-cubin", source, "-o", tmp_path / name]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        output = "".join(pool.map(compile_for, ARCHITECTURES))
    reports = re.findall(
        r"entry function '(\w+)' for 'sm_(\d+)'.*?(\d+) bytes stack frame, (\d+) bytes spill"
        r".*?Used (\d+) registers",
        output,
        re.DOTALL,
    )
    assert {architecture for _, architecture, *_ in reports} == ARCHITECTURES
    for kernel, architecture, stack, spilled, registers in reports:
        assert spilled == "0", f"{kernel} on sm_{architecture}"
        # An array that left the registers is as slow as a spill. sincosf has one, for huge angles.
        assert stack == "0" or "Angles" in kernel, f"{kernel} on sm_{architecture}"
        # A launch fails if its block needs more than a multiprocessor's 65,536 registers.
        threads = 256 if re.search("Attention|Delta|FewRows|Merge|Expand", kernel) else 1024
        assert int(registers) * threads <= 65536, f"{kernel} on sm_{architecture}"
