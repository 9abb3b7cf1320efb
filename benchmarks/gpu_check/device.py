"""The card, the software around it, and the limits that it is measured to have."""

import platform
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu_check.fleet import Fleet
from benchmarks.gpu_check.table import Line
from ftcluster import linux
from ftops.cpu import CpuOps
from ftops.cuda import CudaOps
from ftops.ops import Ops


class Limits(NamedTuple):
    bytes_per_s: float  # of a copy, read plus written
    flops_per_s: float  # of a bfloat16 product

    def lines(self) -> Iterator[Line]:
        yield Line("Copy bandwidth", f"{self.bytes_per_s / 1e9:,.0f} GB/s, read plus written")
        yield Line("bfloat16 matmul", f"{self.flops_per_s / 1e12:,.2f} TFLOP/s")


def open_ops(gpu: int | None) -> Ops:
    return CpuOps(1, None) if gpu is None else CudaOps(gpu)


def device_of(gpu: int | None) -> torch.device:
    return torch.device("cpu" if gpu is None else f"cuda:{gpu}")


def second_card(gpu: int | None) -> int | None:
    """The next one, which is the same if there is only one."""
    return None if gpu is None else (gpu + 1) % torch.cuda.device_count()


def describe(fleet: Fleet, folder: Path) -> Iterator[Line]:
    gpu = fleet.gpu
    ops = open_ops(gpu)
    if gpu is None:
        yield Line("Device", f"the CPU at toy sizes, so no figure counts; {ops.name} kernels")
    else:
        card, (free, total) = torch.cuda.get_device_name(gpu), torch.cuda.mem_get_info(gpu)
        memory = f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
        count = torch.cuda.device_count()
        yield Line("Device", f"{card}, GPU {gpu} of {count}; {memory}; {ops.name} kernels")
        driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        yield Line("CUDA", f"driver {driver}; torch's CUDA {torch.version.cuda}")
    cores, libc = len(linux.usable_cores()), " ".join(platform.libc_ver())
    yield Line("Host", f"{linux.processor_name()}, {cores} cores; {platform.release()}, {libc}")
    commit = _output("git", "describe", "--always", "--dirty")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    own = f"ftcluster {version('ftcluster')} at commit {commit}"
    yield Line("Software", f"{own}; Python {platform.python_version()}, {packages}")


def measure_limits(device: torch.device) -> Limits:
    side = 64 if device.type == "cpu" else 8192
    tall = torch.randn(8 * side, side, dtype=torch.bfloat16, device=device)
    copy_s = best_seconds(partial(torch.empty_like(tall).copy_, tall), rounds=4, repeats=20)
    product_s = best_seconds(lambda: tall[:side] @ tall[-side:].T, rounds=4, repeats=20)
    return Limits(2 * tall.nbytes / copy_s, 2 * side**3 / product_s)


def best_seconds(work: Callable[[], torch.Tensor], rounds: int = 2, repeats: int = 1) -> float:
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        for _ in range(repeats):
            result = work()
        result.flatten()[0].item()  # waits for the device
        times.append((time.perf_counter() - began) / repeats)
    return min(times)


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(command, text=True, timeout=30).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"
