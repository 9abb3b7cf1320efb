"""Compiles the kernels' own source for the CPU, against the emulator's headers."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tvm_ffi import libinfo

ROOT = Path(__file__).parents[2]
KERNELS = ROOT / "cuda_ops/csrc/cuda"
EMULATOR = Path(__file__).parent / "emulator"

# Fibers run on stacks that ASan does not know, so arrays there are left to the bounds check.
_SANITIZE = [
    "-fsanitize=address,alignment,bounds,signed-integer-overflow,shift,integer-divide-by-zero"
]
_SANITIZE += ["-fno-sanitize-recover=all", "--param=asan-stack=0", "-g1"]


class Builder:
    def __init__(self, folder):
        self._folder = folder
        self._objects = {}  # by whether they are sanitized
        self._plain = self._sources("plain")
        self._support = _compile(self._plain.glob("*.cc"), ["-O2"])

    def plain(self):
        self._objects[False] = _compile(self._plain.glob("*.cu"), ["-O1"]) + self._support
        return self._link(self._plain, self._objects[False])

    def sanitized(self):
        sources = self._sources("sanitized")
        self._objects[True] = _compile(sources.glob("*.cu"), ["-O1", *_SANITIZE]) + self._support
        return self._link(sources, self._objects[True], _SANITIZE)

    def planted(self, name, unit, file, old, new, sanitized=True):
        """One of those libraries, with `unit` compiled after one replacement in `file`."""
        sources = self._sources(name)
        text = (sources / file).read_text()
        assert text.count(old) == 1, f"{file} no longer has exactly one {old!r}"
        (sources / file).write_text(text.replace(old, new))
        flags = ["-O0", *_SANITIZE] if sanitized else ["-O2"]
        (changed,) = _compile([sources / unit], flags)
        objects = [changed if o.name == changed.name else o for o in self._objects[sanitized]]
        return self._link(sources, objects, flags)

    def _sources(self, name):
        sources = shutil.copytree(KERNELS, self._folder / name)
        return shutil.copytree(EMULATOR, sources, dirs_exist_ok=True)

    def _link(self, folder, objects, flags=()):
        library = folder / "libftops_cuda.so"
        command = ["g++", "-shared", *flags, *objects, libinfo.find_libtvm_ffi()]
        subprocess.run([*command, "-o", library], check=True)
        return library


def sanitizer_environment():
    """ASan must be the first library in a process, and must find C++'s there to catch throws."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16:redzone=256"
    return os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}


def _compile(sources, flags):
    def compile_one(source):
        includes = [source.parent, libinfo.find_include_path(), libinfo.find_dlpack_include_path()]
        command = ["g++", "-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
        command += ["-fcf-protection=none", *flags, *(f"-I{path}" for path in includes)]
        subprocess.run([*command, "-c", "-xc++", source, "-o", f"{source}.o"], check=True)
        return Path(f"{source}.o")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(compile_one, sources))
