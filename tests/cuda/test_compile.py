"""The kernels as the install compiled them. nvcc is slow, so nothing is compiled again here."""

import os
import re
import subprocess
from importlib.metadata import distribution
from typing import NamedTuple

import pytest

from ftcluster.errors import UserError
from ftops import library
from tests.cuda.build import KERNELS

pytestmark = pytest.mark.slow


class Usage(NamedTuple):
    kernel: str
    architecture: str
    registers: int
    stack_bytes: int


@pytest.fixture(scope="module")
def usages():
    try:
        path = library.find("cuda")
    except UserError as error:
        pytest.skip(str(error))
    files = distribution("nvidia-cuda-cuobjdump").files
    (cuobjdump,) = (file.locate() for file in files if file.name == "cuobjdump")
    dump = subprocess.check_output([cuobjdump, "--dump-resource-usage", path], text=True)
    return [
        Usage(kernel, architecture, int(registers), int(stack_bytes))
        for architecture, code in re.findall(r"arch = (sm_\d+)(.*?)(?=Fatbin|\Z)", dump, re.DOTALL)
        for kernel, registers, stack_bytes in re.findall(r"(\w+):\s+REG:(\d+) STACK:(\d+)", code)
    ]


@pytest.mark.skipif("CUDAARCHS" in os.environ, reason="the build is for chosen cards")
def test_every_kernel_is_built_for_every_architecture(usages):
    sources = "".join(path.read_text() for path in KERNELS.glob("*.cu*"))
    for name in set(re.findall(r"\b([A-Z]\w+Kernel)\(", sources)):
        built = {each.architecture for each in usages if f"{len(name)}{name}" in each.kernel}
        assert built == {"sm_80", "sm_90", "sm_100", "sm_120"}, name


def test_no_kernel_spills_registers(usages):
    """Spills go to the stack, as do arrays that left the registers. sincosf has one of those."""
    assert usages
    assert [each for each in usages if each.stack_bytes > 32 * ("Angles" in each.kernel)] == []


def test_every_block_fits_the_registers_of_a_multiprocessor(usages):
    for each in usages:
        is_small = re.search("Attention|Delta|FewRows|Tiled|Stack|Merge|Expand", each.kernel)
        assert each.registers * (256 if is_small else 1024) <= 65536, each
