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

import psutil

import ftclient
from tests.support.cluster import wait_for
from tests.support.slow_link import SlowLink
from tests.support.standby import Pair
from tests.support.streams import transcript, varied_requests

OF_WORKERS = ("kill", "freeze", "SIGTERM", "drain", "flap", "slow link", "join")
OF_COORDINATORS = ("kill a coordinator", "freeze a coordinator", "SIGTERM a coordinator")
KINDS = (*OF_WORKERS, *OF_COORDINATORS, *OF_WORKERS)  # the first in this order, and then drawn
STREAMS, WORKERS, TIMEOUT_S = 16, 5, 1


def mixed_requests():
    """Each is the arguments of Client.stream."""
    extras = [{}, {"stop": ["e ", "th"]}, {"frequency_penalty": 0.5}, {"n": 2}, {"beam_width": 2}]
    extras += [{}, {"regex": "[a-m ]{400}", "ignore_eos": False}]
    requests = []
    for request, extra in zip(varied_requests(48, new_tokens=40), itertools.cycle(extras)):
        sampling = request.pop("sampling") or {"temperature": 0}
        if "beam_width" in extra:
            sampling = {}
        requests.append(request | sampling | {"logprobs": True, "ignore_eos": True} | extra)
    return requests


def run_worker(arguments, log):
    from ftworker import cli

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv = ["ftworker", *arguments]
    cli.main()


@dataclass
class Outcome:
    faults: Counter = field(default_factory=Counter)
    streams: int = 0
    messages: int = 0
    wrong: list = field(default_factory=list)
    failovers: int = 0
    resident_mb: list = field(default_factory=list)  # the larger coordinator's, through the run


class Workers:
    """They are forked from a process that has imported torch, so that one starts at once."""

    def __init__(self, pair, rng):
        self._pair, self._rng, self._numbers = pair, rng, itertools.count()
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["ftworker.daemon", "ftworker.cli", __name__])
        self.processes, self.links = {}, {}

    def start(self, name=None):
        name = name or f"w{next(self._numbers)}"
        self.end(name)
        link = self.links[name] = SlowLink()
        arguments = [
            *("--cpu", "--threads=1", "--memory=64MiB", f"--name={name}", *link.flags),
            self._pair.flag,
        ]
        log = self._pair.folder / "workers.log"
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

    def wait_for(self, condition):
        return wait_for(lambda: self.supervise() or condition())

    def signal(self, name, number):
        if (process := self.processes.get(name)) and process.is_alive():
            os.kill(process.pid, number)

    def freeze(self, name, seconds):
        self.signal(name, signal.SIGSTOP)
        time.sleep(seconds)
        self.signal(name, signal.SIGCONT)


def disturb_worker(client, workers, rng, kind):
    """Most faults hit a worker that has a stage."""
    members = workers.wait_for(lambda: client.status().workers)
    placed = [worker for worker in members if worker.HasField("stage")]
    name = rng.choice(placed if placed and rng.random() < 0.85 else members).name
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
        with suppress(ftclient.Error):  # it may be refused, or be gone already
            client.drain(name)
    elif kind == "join":
        workers.start()
    elif link := workers.links.get(name):
        link.bits_per_s = rng.choice([2e5, 1e6, 4e6])
        threading.Timer(2, setattr, [link, "bits_per_s", None]).start()


def disturb_coordinator(pair, workers, rng, kind):
    """Most faults hit the one with the workers, and none both. Return the failovers it forgets."""
    pair.wait_open()
    standby, active = sorted(pair.clusters, key=lambda cluster: len(cluster.status().workers))
    victim = active if rng.random() < 0.85 else standby
    process, failovers = victim.coordinator, victim.status().failovers
    if kind == "freeze a coordinator":
        process.send_signal(signal.SIGSTOP)
        time.sleep(rng.uniform(0.2, 3) * TIMEOUT_S)
        process.send_signal(signal.SIGCONT)
        return 0
    process.send_signal(signal.SIGKILL if kind == "kill a coordinator" else signal.SIGTERM)
    workers.wait_for(lambda: process.poll() is not None)
    victim.start_coordinator()
    return failovers


def soak(folder, model, faults, seed=0):
    rng, requests = random.Random(seed), mixed_requests()
    outcome, done = Outcome(), threading.Event()
    settings = {"stages": 2, "replicas": 2, "failure_timeout_s": TIMEOUT_S}
    settings |= {"kv_cache_tokens": 2048, "kv_mirror": True}

    def responses(request):
        for response in client.stream(**request):
            outcome.messages += 1
            yield response

    def stream(number):
        picks = random.Random(number)
        while not done.is_set():
            index = picks.randrange(len(requests))
            try:
                if transcript(responses(requests[index])) != expected[index]:
                    outcome.wrong.append(f"request {index} changed")
            except ftclient.Error as error:
                outcome.wrong.append(f"request {index}: {error.code.name}: {error}")
            outcome.streams += 1

    def disturb(count):
        kind = KINDS[count] if count < len(KINDS) else rng.choice(KINDS)
        if kind in OF_WORKERS:
            disturb_worker(client, workers, rng, kind)
        else:
            outcome.failovers += disturb_coordinator(pair, workers, rng, kind)
        outcome.faults[kind] += 1
        if count % 3 == 2 or rng.random() < 0.5:  # or the next comes at once
            enough = outcome.messages + 4 * STREAMS
            workers.wait_for(lambda: outcome.messages > enough)
        if count % max(1, faults // 5) == 0:
            processes = [psutil.Process(cluster.coordinator.pid) for cluster in pair.clusters]
            outcome.resident_mb.append(max(each.memory_info().rss for each in processes) >> 20)

    with (
        Pair(folder, model, **settings) as pair,
        ftclient.Client(pair.address, timeout_s=240) as client,
        ThreadPoolExecutor(STREAMS) as pool,
    ):
        workers = Workers(pair, rng)
        try:
            workers.wait_for(lambda: client.status().ready)
            expected = list(pool.map(transcript, map(responses, requests)))
            streams = [pool.submit(stream, number) for number in range(STREAMS)]
            for count in range(faults):
                disturb(count)
            done.set()
            workers.wait_for(lambda: all(each.done() for each in streams))
            for each in streams:
                each.result()
            outcome.failovers += sum(cluster.wait_clean().failovers for cluster in pair.clusters)
        finally:
            done.set()
            client.close()  # which ends any stream that still waits
            for name in list(workers.processes):
                workers.end(name)
    return outcome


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
    print(f"the larger coordinator's resident MiB through the run: {outcome.resident_mb}")
    print(
        f"{outcome.streams} streams and {outcome.failovers} failovers in "
        f"{time.monotonic() - began:.0f} s: {len(outcome.wrong)} lost or changed"
    )
    raise SystemExit(bool(outcome.wrong))


if __name__ == "__main__":
    main()
