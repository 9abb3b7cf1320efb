"""The op cases against the reference, and again under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from signal import SIGKILL

import torch

from benchmarks.gpu_check.table import Line, Verdict, checked
from ftops.cases import CASES
from ftops.cpu import CpuOps
from ftops.cuda import CudaOps
from ftops.ops import Ops

# Not initcheck: merging attention's splits loads the empty ones too, and gives them no weight.
_TOOLS = ("memcheck", "racecheck", "synccheck")


def open_ops(gpu: int | None) -> Ops:
    return CpuOps(1, None) if gpu is None else CudaOps(gpu)


def verify_cases(gpu: int | None, folder: Path) -> Iterator[Line]:
    ops, wrong = open_ops(gpu), 0
    cases = [case for case in CASES if case.small or gpu is not None]
    for case in cases:
        try:
            case.verify(ops)
        except AssertionError as error:
            print(f"{case.name}: {error}", file=sys.stderr)
            wrong += 1
    result = f"{len(cases) - wrong} of {len(cases)} match the reference"
    yield checked("Op cases", result, not wrong)


def sanitize(gpu: int | None, folder: Path) -> Iterator[Line]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if gpu is None or program is None:
        yield Line("compute-sanitizer", "needs a GPU and the CUDA toolkit", Verdict.SKIPPED)
        return

    with ExitStack() as stack:
        runs = {}
        for tool in _TOOLS:
            # torch provokes API errors on purpose, and its own kernels are not on trial.
            options = ["--report-api-errors", "no", "--kernel-name", "kns=ftops"]
            command = [program, "--tool", tool, "--error-exitcode", "1", *options]
            runs[tool] = subprocess.Popen(
                [*command, sys.executable, "-m", __name__, str(gpu)],
                # Or a stray access would land inside one of torch's large blocks, and pass.
                env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
                stdout=stack.enter_context((folder / tool).open("w")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(_end, runs[tool])
        for tool, run in runs.items():
            status, output = run.wait(), (folder / tool).read_text(errors="replace")
            subject = f"compute-sanitizer {tool}"
            if "Device not supported" in output:
                yield Line(subject, "it does not support this device", Verdict.SKIPPED)
                continue
            if status:
                print(output[:4000], file=sys.stderr)
            yield checked(subject, output.strip().rpartition("\n")[2].strip("= "), not status)


def _end(run: subprocess.Popen[bytes]) -> None:
    if run.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(run.pid, SIGKILL)
        run.wait()


def _run_under_sanitizer(gpu: int) -> None:
    """Only the larger cases make a kernel reuse its shared memory, so one dtype runs them too."""
    torch.set_num_threads(1)
    ops = CudaOps(gpu)
    for case in CASES:
        if case.small or case.dtype == torch.bfloat16:
            case.verify(ops)


if __name__ == "__main__":
    _run_under_sanitizer(int(sys.argv[1]))
