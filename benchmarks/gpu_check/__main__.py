"""Checks and times ftcluster on one idle GPU, with no network, and prints one table.

Run it from the repository's root. The exit status is 1 if a check failed or was cut short.
"""

import argparse
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_check import kernels, serving, speed
from benchmarks.gpu_check.table import Line, Verdict, render
from ftcluster.errors import UserError

PARTS = {
    "ops": kernels.verify_cases,
    "serving": serving.serve_families,
    "llama": speed.time_llama,
    "gpt": speed.time_gpt,
    "sanitizer": kernels.sanitize,  # last, because its time is the hardest to foresee
}


class OutOfTime(BaseException):
    """Not an Exception, so that no library's handler swallows it."""


def run_parts(names: list[str], gpu: int | None, limit_s: float) -> Iterator[Line]:
    """A part that fails costs one line, and the others still run."""

    def interrupt(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, interrupt)
    deadline = time.monotonic() + limit_s
    for name in names:
        with tempfile.TemporaryDirectory(prefix="gpu_check-") as folder:
            try:
                signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-6))
                yield from PARTS[name](gpu, Path(folder))
            except OutOfTime:
                yield Line(name, f"cut short at {limit_s:g} s: run it alone", Verdict.FAILED)
            except Exception as error:
                traceback.print_exc()
                cause = str(error).partition("\n")[0][:100]
                yield Line(name, f"{type(error).__name__}: {cause}", Verdict.FAILED)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--limit-s", type=float, default=450, help="for all parts together")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--gpu", type=int, default=0, metavar="N")
    where.add_argument("--cpu", action="store_true", help="a small run that tests this command")
    options = parser.parse_args()

    gpu = None if options.cpu else options.gpu
    try:
        ops = kernels.open_ops(gpu)
    except UserError as error:
        parser.exit(2, f"gpu_check: {error}\n")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the daemons end too
    hardware = "CPU, at toy sizes" if gpu is None else torch.cuda.get_device_name(gpu)
    lines = [Line("Device", f"{hardware}; {ops.name} kernels; torch {torch.__version__}")]

    began, report = time.monotonic(), partial(print, file=sys.stderr)
    for line in run_parts(options.only, gpu, options.limit_s):
        report(f"{time.monotonic() - began:4.0f} s  {line.subject}")
        lines.append(line)
    print(render(lines))
    return any(line.verdict is Verdict.FAILED for line in lines)


if __name__ == "__main__":
    sys.exit(main())
