"""Runs the aarch64 kernels under qemu, for a CpuOps in this process. See bridge.cc."""

import json
import os
import subprocess
import sysconfig
import weakref
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm_ffi

import ftops.library

HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build/aarch64"
SYSTEM_LIBRARIES = "/usr/aarch64-linux-gnu"


def build(isa):
    cmake = Path(sysconfig.get_path("scripts"), "cmake")
    subprocess.run([cmake, "-S", HERE, "-B", BUILD, f"-DTVM_FFI={tvm_ffi.__path__[0]}"], check=True)
    jobs = f"--parallel={len(os.sched_getaffinity(0))}"
    subprocess.run([cmake, "--build", BUILD, jobs, "-t", "bridge", f"ftops_{isa}"], check=True)


@contextmanager
def bridged(isa, cpu):
    """Within this, a CpuOps calls the kernels for `isa`, on one of qemu's CPUs."""
    command = ["qemu-aarch64", "-cpu", cpu, "-L", SYSTEM_LIBRARIES]
    command += [BUILD / "bridge", BUILD / f"libftops_{isa}.so"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        library = Library(process)
        patch.setattr(ftops.library, "load", lambda _: library)
        yield


class Library:
    """In place of the module that ftops.library.load returns."""

    def __init__(self, process):
        self._process = process
        self._instruction_sets = self._read_line().split()
        self._ops = [str(name) for name in ftops.library.load("portable").start(1, [])]
        self._addresses = {}  # of each result: from that of its copy here to that in the bridge

    def instruction_sets(self):
        return self._instruction_sets

    def start(self, threads, cores):
        return {name: partial(self._call, threads, name) for name in self._ops}

    def allocate(self, size, huge):
        return self._call(0, "allocate", size, huge)

    def _call(self, threads, name, *arguments):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        storages = list(dict.fromkeys(each.untyped_storage() for each in tensors))
        request = {
            "threads": threads,
            "name": name,
            "arguments": [_describe(each, storages) for each in arguments],
            "storages": [(self._addresses.get(s.data_ptr(), 0), s.nbytes()) for s in storages],
        }
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        for storage in storages:
            self._process.stdin.write(_bytes(storage))
        self._process.stdin.flush()

        outcome, _, rest = self._read_line().partition(" ")
        if outcome == "failed":
            raise ValueError(rest)
        for storage in storages:
            self._process.stdout.readinto(_bytes(storage))
        address, size = map(int, rest.split())
        if not address:
            return None
        result = np.empty(size, np.uint8)
        self._process.stdout.readinto(result)
        self._addresses[result.ctypes.data] = address
        weakref.finalize(result, self._addresses.pop, result.ctypes.data)
        return result

    def _read_line(self):
        line = self._process.stdout.readline()
        assert line, f"the bridge ended with status {self._process.wait()}"
        return line.decode().strip()


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def _describe(argument, storages):
    if isinstance(argument, torch.dtype):
        return str(argument).removeprefix("torch.")
    if not isinstance(argument, torch.Tensor):
        return argument
    return {
        "storage": storages.index(argument.untyped_storage()),
        "offset": argument.storage_offset() * argument.itemsize,
        "dtype": _describe(argument.dtype, storages),
        "shape": argument.shape,
        "strides": argument.stride(),
    }
