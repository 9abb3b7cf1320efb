"""The pause that a stream sees when a worker is killed or frozen.

    python benchmarks/failover.py

It fails if a stream differs from an undisturbed one. Each try has a cluster of its own, since
workers that fail again and again are quarantined.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from signal import SIGKILL, SIGSTOP, Signals

import psutil
from servers import Ours, add_cluster_options

from ftcluster.network import Address

WORKERS, FAILURE_TIMEOUT_S = 3, 5
SAMPLING = {"max_new_tokens": 96, "ignore_eos": True, "temperature": 1.0, "seed": 1}
LAYOUTS = {
    "two stages and a spare": (f"local_workers={WORKERS}", "stages=2"),
    "three replicas": (f"local_workers={WORKERS}", f"replicas={WORKERS}"),
}


def worker_processes(ours: Ours) -> dict[str, psutil.Process]:
    """Wait for every replica, and return the workers' processes, known by their ports."""
    while not all(replica.ready for replica in ours.client.status().replicas):
        time.sleep(0.1)
    status = ours.client.status()
    owners = {
        connection.laddr.port: process
        for process in ours.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    return {w.name: owners[Address.parse(w.address).port] for w in status.workers}


def tokens(ours: Ours) -> Iterator[tuple[int, float]]:
    prompt = list(range(1000, 1128))
    with closing(ours.client.stream(prompt, logprobs=True, **SAMPLING)) as responses:
        for response in responses:
            yield from ((token.id, token.logprob) for token in response.outputs[0].logprobs)


def longest_gap(ours: Ours, stage: int, number: Signals) -> float:
    expected, processes, seen, times = list(tokens(ours)), worker_processes(ours), [], []
    for token in tokens(ours):
        seen.append(token)
        times.append(time.perf_counter())
        if len(seen) == 32:
            status = ours.client.status()
            (replica,) = [replica.index for replica in status.replicas if replica.running]
            stages = [w for w in status.workers if w.HasField("stage") and w.replica == replica]
            processes[stages[stage].name].send_signal(number)
    assert seen == expected, "a stream changed"
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    for (name, settings), number in itertools.product(LAYOUTS.items(), (SIGKILL, SIGSTOP)):
        gaps = []
        for stage in (0, -1, 0):
            with Ours(options, *settings, f"failure_timeout_s={FAILURE_TIMEOUT_S}") as ours:
                gaps.append(longest_gap(ours, stage, number))
        median, worst = statistics.median(gaps), max(gaps)
        print(f"{name}, {number.name}: median {median:.2f} s, worst {worst:.2f} s", flush=True)
    print(f"failure_timeout_s is {FAILURE_TIMEOUT_S}")


if __name__ == "__main__":
    main()
