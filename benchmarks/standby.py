"""The pause that ftclient's streams see when their coordinator is killed or frozen.

    python benchmarks/standby.py [--streams 16] [--prompt-tokens 1024] [--freeze]

Two coordinators share two workers. It fails if a stream differs from an undisturbed one.
"""

import argparse
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from signal import SIGKILL, SIGSTOP, SIGTERM, Signals, signal
from typing import IO

from servers import HOST, add_cluster_options, free_ports

import ftclient

WORKERS, FAILURE_TIMEOUT_S = 2, 5
SAMPLING = {"ignore_eos": True, "temperature": 1.0, "seed": 1, "logprobs": True}
# The signal is sent once every stream has this many tokens.
UNDER_WAY = 8


@dataclass
class Stream:
    prompt: list[int]
    tokens: list[tuple[int, float]] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def read(self, client: ftclient.Client, new_tokens: int) -> None:
        for response in client.stream(self.prompt, max_new_tokens=new_tokens, **SAMPLING):
            self.tokens += [(token.id, token.logprob) for token in response.outputs[0].logprobs]
            self.times.append(time.perf_counter())

    def longest_gap(self, since: float) -> float:
        gaps = [b - a for a, b in itertools.pairwise(self.times) if b > since]
        assert gaps, "a stream ended before the signal: raise --new-tokens"
        return max(gaps)


class Daemons:
    """Two coordinators and their workers, which end with the stack."""

    def __init__(self, options: argparse.Namespace, stack: ExitStack, log: IO[bytes]) -> None:
        self._options, self._stack, self._log = options, stack, log
        addresses = [f"{HOST}:{port}" for port in free_ports(6)]
        self._http, self._listen, self._cluster = addresses[:2], addresses[2:4], addresses[4:]
        self.client = stack.enter_context(ftclient.Client(",".join(self._listen)))
        self._coordinators = [self._start_coordinator(index) for index in range(2)]
        listed = f"--coordinator={','.join(self._cluster)}"
        self._workers = [
            self._start("ftworker", "--cpu", "--threads=1", f"--name=w{index}", listed)
            for index in range(WORKERS)
        ]

    def wait_ready(self) -> int:
        """Wait until one coordinator serves and the other stands by. Return which one serves."""
        while True:
            if any(each.poll() is not None for each in (*self._coordinators, *self._workers)):
                self._log.seek(0)
                sys.exit(self._log.read()[-4000:].decode(errors="replace"))
            with suppress(ftclient.Error):
                statuses = [_status(address) for address in self._listen]
                ready = [status.ready for status in statuses]
                if any(ready) and all(status.layers for status in statuses):
                    return ready.index(True)
            time.sleep(0.2)

    def signal(self, index: int, number: Signals) -> None:
        self._coordinators[index].send_signal(number)

    def restart(self, index: int) -> None:
        self._coordinators[index].kill()
        self._coordinators[index].wait()
        self._coordinators[index] = self._start_coordinator(index)

    def _start_coordinator(self, index: int) -> subprocess.Popen[bytes]:
        settings = [
            f"http={self._http[index]}",
            f"listen={self._listen[index]}",
            f"cluster_listen={self._cluster[index]}",
            "local_workers=0",
            f"stages={WORKERS}",
            f"failure_timeout_s={FAILURE_TIMEOUT_S}",
            *self._options.set,
        ]
        flags = [f"--set={setting}" for setting in settings]
        return self._start("ftcoord", f"--model={self._options.model}", *flags)

    def _start(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", program, *arguments]
        if self._options.cores:
            command = ["taskset", "--cpu-list", self._options.cores, *command]
        process = subprocess.Popen(command, stdout=self._log, stderr=self._log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


def _status(address: str) -> ftclient.ClusterStatus:
    with ftclient.Client(address) as client:
        return client.status()


def run(
    client: ftclient.Client, prompts: list[list[int]], new_tokens: int, disturb: Callable[[], None]
) -> tuple[list[Stream], float]:
    """The streams, and when they were disturbed."""
    streams = [Stream(prompt) for prompt in prompts]
    with ThreadPoolExecutor(len(streams)) as pool:
        readers = [pool.submit(stream.read, client, new_tokens) for stream in streams]
        while min(len(stream.tokens) for stream in streams) < UNDER_WAY:
            if any(reader.done() and reader.exception() for reader in readers):
                break
            time.sleep(0.005)
        disturbed_at = time.perf_counter()
        disturb()
        for reader in readers:
            reader.result()
    return streams, disturbed_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--tries", type=int, default=3)
    parser.add_argument("--freeze", action="store_true", help="send SIGSTOP, not SIGKILL")
    options = parser.parse_args()
    number = SIGSTOP if options.freeze else SIGKILL
    signal(SIGTERM, lambda *_: sys.exit(1))  # or the daemons would stay

    with tempfile.TemporaryFile() as log, ExitStack() as stack:
        daemons = Daemons(options, stack, log)
        daemons.wait_ready()
        client, rng = daemons.client, random.Random(0)
        ids = range(client.model().vocab_size)
        prompts = [rng.choices(ids, k=options.prompt_tokens) for _ in range(options.streams)]
        began = time.perf_counter()
        expected, _ = run(client, prompts, options.new_tokens, lambda: None)
        print(f"the prompts took {max(each.times[0] for each in expected) - began:.2f} s")

        pauses = []
        for _ in range(options.tries):
            active = daemons.wait_ready()
            disturb = partial(daemons.signal, active, number)
            streams, disturbed_at = run(client, prompts, options.new_tokens, disturb)
            assert [s.tokens for s in streams] == [s.tokens for s in expected], "a stream changed"
            pauses += [stream.longest_gap(disturbed_at) for stream in streams]
            daemons.restart(active)
    print(
        f"{number.name}: pauses of {min(pauses):.2f} s at best, {statistics.median(pauses):.2f} s "
        f"in the median and {max(pauses):.2f} s at worst. All {len(pauses)} streams were unchanged"
    )


if __name__ == "__main__":
    main()
