"""Kernels for every instruction set. Those that this CPU lacks run from their source, emulated."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tvm_ffi
from tvm_ffi import libinfo

import ftops.cpu
from ftops.cpu import INSTRUCTION_SETS, CpuOps, supported_instruction_sets

KERNELS = Path(__file__).parents[2] / "cuda_ops/csrc/cpu"
EMULATOR = Path(__file__).parent / "emulator"
NATIVE = supported_instruction_sets()
EMULATED = ("avx512", "avx512vnni") if platform.machine() == "x86_64" else ()  # see test_arm.py too

_ASSEMBLY = 'asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(columns), "v"(input));'
_INTRINSIC = "sum = Sum(_mm512_dpbusd_epi32(__m512i(sum), columns, input));"


def build_emulated(isa, folder):
    sources = shutil.copytree(KERNELS, folder / isa)
    text = (sources / "avx512.h").read_text()
    (sources / "avx512.h").write_text(text.replace(_ASSEMBLY, _INTRINSIC))
    includes = [EMULATOR, sources, sources / isa]
    includes += [libinfo.find_include_path(), libinfo.find_dlpack_include_path()]
    flags = ["-std=c++20", "-O1", "-march=native", "-ffp-contract=off", "-Wno-psabi"]
    flags += ["-fPIC", "-fvisibility=hidden", *(f"-I{path}" for path in includes)]

    def compile_one(source):
        subprocess.run(["g++", *flags, "-c", source, "-o", f"{source}.o"], check=True)
        return f"{source}.o"

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, sorted(sources.rglob("*.cc"), reverse=True)))
    library = sources / "library.so"
    subprocess.run(
        ["g++", "-shared", *objects, libinfo.find_libtvm_ffi(), "-o", library], check=True
    )
    return tvm_ffi.load_module(library)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            isa, marks=() if isa in NATIVE else (pytest.mark.slow, pytest.mark.timeout(900))
        )
        for isa in INSTRUCTION_SETS
        if isa in NATIVE or isa in EMULATED
    ],
)
def ops(request, tmp_path_factory):
    isa = request.param
    with pytest.MonkeyPatch.context() as patch:
        if isa not in NATIVE:
            emulated, load = (
                build_emulated(isa, tmp_path_factory.mktemp("emulated")),
                ftops.library.load,
            )
            patch.setattr(
                ftops.library, "load", lambda name: emulated if name == isa else load(name)
            )
            patch.setattr(ftops.cpu, "supported_instruction_sets", lambda: [*NATIVE, isa])
        yield CpuOps(1, isa=isa)
