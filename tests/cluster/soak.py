"""Mixed faults on real daemons, under 16 streams that must all say what they say undisturbed.

python -m tests.cluster.soak [--faults 1000] [--seed 0]
"""

import argparse
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import psutil

from tests.support.cluster import Cluster
from tests.support.slow_link import SlowLink
from tests.support.streams import together, transcript, varied_requests

KINDS = ("kill", "freeze", "SIGTERM", "drain", "flap", "slow link", "join")
STREAMS, WORKERS, TIMEOUT_S = 16, 5, 1


def mixed_requests():
    extras = itertools.cycle([{}, {}, {}, {"n": 2}, {}, {"beam_width": 2, "sampling": {}}])
    return [request | next(extras) for request in varied_requests(48, new_tokens=40)]


def run_worker(arguments, log):
    from ftworker import cli

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv = ["ftworker", *arguments]
    cli.main()


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    streams: int = 0
    wrong: list = field(default_factory=list)
    failovers: int = 0
    resident_mb: list = field(default_factory=list)  # the coordinator's, through the run


class Workers:
    """They are forked from a process that has imported torch, so that one starts at once."""

    def __init__(self, cluster, rng):
        self._cluster, self._rng, self._numbers = cluster, rng, itertools.count()
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["ftworker.daemon", "ftworker.cli", __name__])
        self.processes, self.links = {}, {}

    def start(self, name=None):
        name = name or f"w{next(self._numbers)}"
        self.end(name)
        link = self.links[name] = SlowLink()
        arguments = [
            *("--cpu", "--threads=1", "--memory=64MiB", f"--name={name}", *link.flags),
            f"--coordinator={self._cluster.settings['cluster_listen']}",
        ]
        log = self._cluster.folder / "workers.log"
        self.processes[name] = self._context.Process(target=run_worker, args=[arguments, log])
        self.processes[name].start()

    def end(self, name):
        if process := self.processes.pop(name, None):
            process.kill()
            process.join()
            process.close()
            self.links.pop(name).close()

    def supervise(self):
        """Half of those that have exited return under their names, and so with their records."""
        for name in [name for name, process in self.processes.items() if not process.is_alive()]:
            self.end(name)
            if len(self.processes) < WORKERS:
                self.start(name if self._rng.random() < 0.5 else None)
        while len(self.processes) < WORKERS:
            self.start()

    def signal(self, name, number):
        if (process := self.processes.get(name)) and process.is_alive():
            os.kill(process.pid, number)

    def freeze(self, name, seconds):
        self.signal(name, signal.SIGSTOP)
        time.sleep(seconds)
        self.signal(name, signal.SIGCONT)


def disturb(cluster, workers, rng, kind):
    """Most faults hit a worker that has a stage."""
    status = cluster.wait_until(lambda status: workers.supervise() or status.workers)
    placed = [worker for worker in status.workers if worker.HasField("stage")]
    name = rng.choice(placed if placed and rng.random() < 0.85 else status.workers).name
    if kind == "kill":
        workers.signal(name, signal.SIGKILL)
    elif kind == "SIGTERM":
        workers.signal(name, signal.SIGTERM)
    elif kind == "freeze":
        workers.freeze(name, rng.uniform(0.2, 1.5) * TIMEOUT_S)
    elif kind == "flap":
        for _ in range(2):
            workers.freeze(name, 1.2 * TIMEOUT_S)
            time.sleep(0.2)
    elif kind == "drain":
        with suppress(grpc.RpcError):  # it may be refused, or be gone already
            cluster.drain(name)
    elif kind == "join":
        workers.start()
    elif link := workers.links.get(name):
        link.bits_per_s = rng.choice([2e5, 1e6, 4e6])
        threading.Timer(2, setattr, [link, "bits_per_s", None]).start()


def soak(folder, model, faults, seed=0):
    rng, requests, outcome, done = (
        random.Random(seed),
        mixed_requests(),
        Outcome(),
        threading.Event(),
    )
    settings = {"stages": 2, "replicas": 2, "failure_timeout_s": TIMEOUT_S, "kv_cache_tokens": 2048}

    def stream(number):
        picks = random.Random(number)
        while not done.is_set():
            index = picks.randrange(len(requests))
            try:
                if transcript(cluster.stream(**requests[index])) != expected[index]:
                    outcome.wrong.append(f"request {index} changed")
            except grpc.RpcError as error:
                outcome.wrong.append(f"request {index}: {error.details()}")
            outcome.streams += 1

    with Cluster(folder, model, wait=False, **settings) as cluster:
        workers, coordinator = Workers(cluster, rng), psutil.Process(cluster.coordinator.pid)
        try:
            cluster.wait_until(lambda status: workers.supervise() or status.ready)
            expected = together(cluster, requests)
            with ThreadPoolExecutor(STREAMS) as pool:
                clients = [pool.submit(stream, number) for number in range(STREAMS)]
                try:
                    for count in range(faults):
                        kind = KINDS[count % len(KINDS)] if count < 14 else rng.choice(KINDS)
                        disturb(cluster, workers, rng, kind)
                        outcome.faults[kind] += 1
                        if count % 3 == 2 or rng.random() < 0.5:  # or the next comes at once
                            wait_for_tokens(cluster, workers)
                        if count % max(1, faults // 5) == 0:
                            outcome.resident_mb.append(coordinator.memory_info().rss >> 20)
                finally:
                    done.set()
                cluster.wait_until(lambda _: workers.supervise() or all(c.done() for c in clients))
                for client in clients:
                    client.result()
            outcome.failovers = cluster.wait_clean().failovers
        finally:
            for name in list(workers.processes):
                workers.end(name)
    return outcome


def wait_for_tokens(cluster, workers):
    enough = cluster.status().tokens_generated + 4 * STREAMS
    cluster.wait_until(lambda status: workers.supervise() or status.tokens_generated > enough)


def main():
    from tests.support.checkpoints import tiny_checkpoint

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder, began = Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    print(f"the logs are in {folder}", flush=True)
    model = tiny_checkpoint("llama", folder / "model")
    outcome = soak(folder, model, options.faults, options.seed)
    print(*outcome.wrong, f"faults: {dict(outcome.faults)}", sep="\n")
    print(f"the coordinator's resident MiB through the run: {outcome.resident_mb}")
    print(
        f"{outcome.streams} streams and {outcome.failovers} failovers in "
        f"{time.monotonic() - began:.0f} s: {len(outcome.wrong)} lost or changed"
    )
    raise SystemExit(bool(outcome.wrong))


if __name__ == "__main__":
    main()
