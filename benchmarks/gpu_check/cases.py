"""The op cases against the reference, with every kernel, and again under compute-sanitizer."""

import os
import random
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.gpu_check.device import open_ops
from benchmarks.gpu_check.fleet import Fleet
from benchmarks.gpu_check.table import Line, Verdict, checked
from ftops.cases import CASES, Case
from ftops.check import faults

# Not initcheck: merging attention's splits loads the empty ones too, and gives them no weight.
_TOOLS = ("memcheck", "racecheck", "synccheck")
_SANITIZE_S = 120  # the tools slow a kernel by a factor that is hard to foresee


def verify_cases(fleet: Fleet, folder: Path) -> Iterator[Line]:
    torch.set_num_threads(1)
    ops = open_ops(fleet.gpu)
    by_op: dict[str, list[Case]] = defaultdict(list)
    for case in CASES:
        if case.small or fleet.gpu is not None:
            by_op[case.op].append(case)
    for op, cases in by_op.items():
        print(f"checking {op}", file=sys.stderr)
        found = []
        for fault in faults(ops, cases):  # said at once, since a bad access fails all that follows
            found.append(fault)
            print(fault, file=sys.stderr)
        right = len(cases) - len({fault.case.name for fault in found})
        result = f"{right} of {len(cases)} cases match the reference"
        if wrong := sorted({str(fault.variant or "plain") for fault in found}):
            result += f"; wrong kernels: {', '.join(wrong)}"
        yield checked(op, result, not found)


def sanitize(fleet: Fleet, folder: Path) -> Iterator[Line]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if fleet.gpu is None or program is None:
        yield Line("compute-sanitizer", "needs a GPU and the CUDA toolkit", Verdict.SKIPPED)
        return

    runs = {}
    for tool in _TOOLS:
        # torch provokes API errors on purpose, and its own kernels are not on trial.
        options = ["--report-api-errors", "no", "--kernel-name", "kns=ftops"]
        command = [program, "--tool", tool, "--error-exitcode", "1", "--print-limit", "5", *options]
        with (folder / f"{tool}.log").open("w") as log:
            runs[tool] = subprocess.Popen(
                [*command, sys.executable, "-m", __name__, str(fleet.gpu)],
                # Or a stray access would land inside one of torch's large blocks, and pass.
                env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
                stdout=log,
                stderr=log,
            )
    for tool, run in runs.items():
        status, output = run.wait(), (folder / f"{tool}.log").read_text(errors="replace")
        if "Device not supported" in output:
            yield Line(tool, "it does not support this device", Verdict.SKIPPED)
            continue
        ran = re.search(r"ran \d+ of \d+ cases", output)
        last = output.strip().rpartition("\n")[2].strip("= ")
        yield checked(tool, f"{ran[0]}; {last}" if ran else last, bool(ran) and not status)


def _run_under_sanitizer(gpu: int) -> None:
    """Only the larger cases make a kernel reuse its shared memory, so one dtype runs them too."""
    torch.set_num_threads(1)
    ops, deadline = open_ops(gpu), time.monotonic() + _SANITIZE_S
    cases = [case for case in CASES if case.small or case.dtype == torch.bfloat16]
    random.Random(0).shuffle(cases)  # so that a run that ends early has seen all kinds
    done = 0
    while done < len(cases) and time.monotonic() < deadline:
        for fault in faults(ops, [cases[done]]):
            sys.exit(str(fault))
        done += 1
    print(f"ran {done} of {len(cases)} cases")


if __name__ == "__main__":
    _run_under_sanitizer(int(sys.argv[1]))
