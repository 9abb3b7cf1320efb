"""Checks and times ftcluster on an idle GPU, with no network, and writes one report.

Run it from the repository's root. The exit status is 1 if a check failed or was cut short.
"""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.runner import Part, Runner
from ftcluster import linux

DEVICE = Part("device", "benchmarks.gpu_check.device:describe")
PARTS = {
    name: Part(name, f"benchmarks.gpu_check.{function}", alone)
    for name, function, alone in [
        ("sanitizer", "cases:sanitize", False),  # the longest, so it starts first
        ("ops", "cases:verify_cases", False),
        ("serving", "models:serve_families", False),
        ("quantised", "models:serve_quantised", False),
        ("experts", "models:serve_experts_and_latents", False),
        ("constraints", "features:constrain", False),
        ("long", "features:read_long_prompts", False),
        ("moves", "changes:move_kv", False),
        ("nccl", "changes:split_over_ranks", False),
        ("drafts", "features:draft", True),
        ("kernels", "kernels:time_kernels", True),
        ("llama", "speed:time_llama", True),
        ("gpt", "speed:time_gpt", True),
    ]
}
_MOST_JOBS = 4
_JOB_BYTES = 10 << 30  # of host memory, for up to five processes that have loaded CUDA


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, metavar="PART", help=f"any of {', '.join(PARTS)}")
    add("--report", type=Path, default=Path("gpu_check.md"), metavar="FILE")
    add("--limit-s", type=float, default=600, help="for each part")
    room = len(linux.usable_cores()) // 2, linux.available_memory() // _JOB_BYTES
    jobs = max(min(*room, _MOST_JOBS), 1)
    add("--jobs", type=int, default=jobs, help="parts at a time, of those that time nothing")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--gpu", type=int, default=0, metavar="N")
    where.add_argument("--cpu", action="store_true", help="a small run that tests this command")
    options = parser.parse_args()
    if options.jobs < 1 or not 0 <= options.limit_s <= 86_400:
        parser.error("--jobs must be at least 1, and --limit-s from 0 to 86400")
    return options


def main() -> int:
    options = parse_options()
    parts = [part for name, part in PARTS.items() if name in (options.only or PARTS)]
    try:
        report = Report(options.report, [part.name for part in (DEVICE, *parts)])
    except OSError as error:
        print(f"gpu_check: {options.report}: {error.strerror}; see --report", file=sys.stderr)
        return 2

    runner = Runner(None if options.cpu else options.gpu)
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, runner.interrupt)
    report.add(device := runner.run(DEVICE, limit_s=300))
    if device.failed:
        print(f"gpu_check: {device.lines[-1].result}", file=sys.stderr)
        return 2
    for outcome in runner.run_all(parts, options.limit_s, options.jobs):
        report.add(outcome)
        verdict = "FAILED" if outcome.failed else "done"
        print(f"{outcome.name}: {verdict} in {outcome.seconds:.0f} s", file=sys.stderr)
    print(report.table())
    print(f"{report.summary()} The report is in {options.report}.", file=sys.stderr)
    return int(not report.passed)


if __name__ == "__main__":
    sys.exit(main())
