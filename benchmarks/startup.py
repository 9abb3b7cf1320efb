"""How long a warm start takes, and how much memory a worker needs beyond its weights and KV.

    python benchmarks/startup.py [--set local_workers=2]

Memory is the resident set after the `batch` workload, less that of an interpreter which has only
imported the worker's modules. The prefix cache is off, so the KV in use is the workload's own.
The weights count as they are held, which may be less than the plan allows for them.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from servers import Ours, add_cluster_options

from ftclient import load
from ftcluster.errors import UserError, exit_on_user_error
from ftcluster.network import Address
from ftcluster.spec import blocks_for

_IMPORTS = "import ftworker.cli, ftworker.daemon, psutil; print(psutil.Process().memory_info().rss)"


def start_s(options: argparse.Namespace) -> float:
    began = time.perf_counter()
    with Ours(options):
        return time.perf_counter() - began


def process_at(ours: Ours, address: str) -> psutil.Process:
    port = Address.parse(address).port
    return next(
        process
        for process in ours.processes()
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port
    )


def held_weight_bytes(process: psutil.Process) -> int:
    """Weights are all that a CPU worker keeps in memory for which it has asked huge pages."""
    maps = Path(f"/proc/{process.pid}/smaps").read_text()
    regions = re.findall(r"^Rss: +(\d+) kB$.*?^VmFlags:(.*?)$", maps, re.MULTILINE | re.DOTALL)
    return sum(1024 * int(size) for size, flags in regions if "hg" in flags.split())


def report_memory(ours: Ours) -> None:
    bare = int(subprocess.check_output([sys.executable, "-c", _IMPORTS]))
    batch = load.WORKLOADS["batch"]
    load.run(batch, ours.send, ours.client.model().vocab_size)
    blocks = batch.clients * blocks_for(batch.prompt_tokens + batch.new_tokens)
    status = ours.client.status()
    print(f"the interpreter and its libraries: {bare / 1e6:.0f} MB")
    for worker in status.workers:
        if worker.HasField("stage"):
            process = process_at(ours, worker.address)
            beyond, weights = process.memory_info().rss - bare, held_weight_bytes(process)
            kv = worker.kv_bytes * min(1, blocks / status.kv_blocks_total)
            print(
                f"stage {worker.stage}: {beyond / 1e6:.0f} MB more, for "
                f"{weights / 1e6:.0f} MB of weights and {kv / 1e6:.0f} MB of KV: "
                f"{beyond / (weights + kv) - 1:+.1%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.add_argument("--rounds", type=int, default=3, help="starts to time")
    options = parser.parse_args()
    if options.rounds < 1:
        raise UserError("--rounds must be at least 1")

    os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"  # or what numpy has freed would pass for weights
    with Ours(options, "prefix_cache=false") as ours:  # this start also warms the file cache
        report_memory(ours)
    times = [start_s(options) for _ in range(options.rounds)]
    print(
        f"warm start to ready: {statistics.median(times):.1f} s, the median of {len(times)} "
        f"({min(times):.1f} to {max(times):.1f})"
    )


if __name__ == "__main__":
    with exit_on_user_error(Path(sys.argv[0]).name):
        main()
