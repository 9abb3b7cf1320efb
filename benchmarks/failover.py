"""What a kill, a drain and a join cost the streams that are running, and what the mirror costs.

    python benchmarks/failover.py [pause] [long] [cost]

pause  Kills with a spare standing by, then a drain and a join, all under one set of streams.
long   The kills again, with contexts four times as long.
cost   Throughput with a mirror and without, on two clusters that take turns.

It fails if a stream's log-probabilities differ by a bit from those of a fresh computation.
"""

import argparse
import itertools
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psutil
from servers import HOST, Ours, add_cluster_options, free_ports

from ftclient import Client
from ftcluster.v1.admin_pb2 import ClusterStatus

PARTS = "pause", "long", "cost"
LONGER = 4
_PATIENCE_S = 600


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"the cluster did not get there in {_PATIENCE_S} s")
        time.sleep(0.1)


class Fleet:
    """Two stages and a spare, of one thread each. Each has memory of its own, as on three hosts."""

    def __init__(self, options: argparse.Namespace, stack: ExitStack, *settings: str) -> None:
        self._options, self._stack = options, stack
        self._address = f"{HOST}:{free_ports(1)[0]}"
        self.workers: dict[str, subprocess.Popen[bytes]] = {}
        for _ in range(3):
            self.start_worker()
        own = f"cluster_listen={self._address}", "local_workers=0", "stages=2", "speculation=false"
        self._ours = stack.enter_context(Ours(options, *own, *settings))
        self.client = self._ours.client
        wait_for(lambda: len(self.client.status().workers) == 3)

    def start_worker(self) -> None:
        name, cores = f"w{len(self.workers)}", self._options.cores
        command = ["taskset", "--cpu-list", cores] if cores else []
        command += [sys.executable, "-m", "ftworker", "--cpu", "--threads=1", f"--name={name}"]
        command += [f"--coordinator={self._address}", f"--memory={self._options.memory}"]
        worker = self.workers[name] = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        self._stack.callback(worker.wait)
        self._stack.callback(worker.kill)

    def stage(self, index: int) -> str:
        return self.client.status().workers[index].name

    def await_spare(self, lag_blocks: int) -> None:
        def is_ready(status: ClusterStatus) -> bool:
            is_warm = len(status.workers) == 3 and status.workers[-1].load_progress == 1
            return is_warm and status.kv_blocks_full - status.kv_blocks_mirrored <= lag_blocks

        wait_for(lambda: is_ready(self.client.status()))

    def cpu_s(self) -> float:
        workers = [psutil.Process(worker.pid) for worker in self.workers.values()]
        return sum(sum(each.cpu_times()[:2]) for each in [*self._ours.processes(), *workers])


class Stream(threading.Thread):
    def __init__(self, client: Client, prompt: list[int]) -> None:
        super().__init__(daemon=True)
        self._client, self.prompt = client, prompt
        self.tokens: list[tuple[int, float]] = []
        self.times: list[float] = []
        self.wanted = True

    def run(self) -> None:
        responses = self._client.stream(
            self.prompt, logprobs=True, ignore_eos=True, temperature=1.0, seed=1
        )
        with closing(responses):
            for response in responses:
                self.tokens += [(each.id, each.logprob) for each in response.outputs[0].logprobs]
                self.times.append(time.perf_counter())
                if not self.wanted:
                    return

    def check(self) -> None:
        """A prompt that is scored takes nothing from the cache."""
        ids = self.prompt + [token for token, _ in self.tokens]
        scores = self._client.generate(ids, max_new_tokens=0, prompt_logprobs=True).prompt_logprobs
        fresh = [(each.id, each.logprob) for each in scores[-len(self.tokens) :]]
        assert fresh == self.tokens, "a stream changed"


class Load:
    def __init__(self, client: Client, prompts: list[list[int]]) -> None:
        self._client = client
        self.streams = [Stream(client, prompt) for prompt in prompts]
        began = time.perf_counter()
        for stream in self.streams:
            stream.start()
        self._advance()
        self.prompts_s = max(stream.times[0] for stream in self.streams) - began

    def disturb(self, name: str, change: Callable[[], object]) -> float:
        """Report what a change costs, and return the longest wait between two tokens."""
        before, marks = self._client.status(), [len(s.times) - 1 for s in self.streams]
        change()
        wait_for(lambda: (now := self._client.status()).ready and now.epoch > before.epoch)
        self._advance()
        times = [stream.times[mark:] for stream, mark in zip(self.streams, marks, strict=True)]
        pause_s = max(b - a for each in times for a, b in itertools.pairwise(each))
        again = self._client.status().tokens_recomputed - before.tokens_recomputed
        each = again / len(self.streams)
        print(f"  {name}: paused {pause_s:.2f} s, computed {each:.1f} tokens a stream again")
        return pause_s

    def end(self) -> None:
        for stream in self.streams:
            stream.wanted = False
        for stream in self.streams:
            stream.join()

    def _advance(self) -> None:
        """Let each stream get a few more tokens."""
        goals = {stream: len(stream.times) + 3 for stream in self.streams}
        wait_for(lambda: all(len(s.times) >= n or not s.is_alive() for s, n in goals.items()))
        assert all(stream.is_alive() for stream in self.streams), "a stream ended too early"


def prompts_of(count: int, tokens: int, seed: int = 0) -> list[list[int]]:
    rng = random.Random(seed)
    return [rng.choices(range(100, 500), k=tokens) for _ in range(count)]


@contextmanager
def loaded(options: argparse.Namespace, tokens: int) -> Iterator[tuple[Fleet, Load]]:
    with ExitStack() as stack:
        fleet = Fleet(options, stack)
        fleet.await_spare(0)
        load = Load(fleet.client, prompts_of(options.streams, tokens))
        print(f"{options.streams} prompts of {tokens} tokens took {load.prompts_s:.1f} s")
        yield fleet, load
        load.end()
        load.streams[0].check()


def kills(options: argparse.Namespace, fleet: Fleet, load: Load) -> float:
    pauses = []
    for attempt in range(options.kills):
        if attempt:
            fleet.start_worker()
        fleet.await_spare(lag_blocks=options.streams)
        stage = attempt % 2
        pauses.append(load.disturb(f"stage {stage} killed", fleet.workers[fleet.stage(stage)].kill))
    print(f"  the longest pause is 1/{load.prompts_s / max(pauses):.1f} of the prompts' time")
    return max(pauses)


def pause(options: argparse.Namespace) -> float:
    with loaded(options, options.tokens) as (fleet, load):
        pause_s = kills(options, fleet, load)
        load.disturb("a drain, to one stage", lambda: fleet.client.drain(fleet.stage(0)))
        load.disturb("a join, to two stages", fleet.start_worker)
        usage = fleet.client.generate(load.streams[0].prompt, max_new_tokens=1).usage
        print(f"  afterwards, {usage.cached_tokens} of a prompt's tokens came from the cache")
    return pause_s


def throughput(fleet: Fleet, prompts: list[list[int]], new_tokens: int) -> tuple[float, float]:
    """The seconds that a batch takes on the clock, and on all the daemons' CPUs."""

    def generate(prompt: list[int]) -> None:
        fleet.client.generate(prompt, max_new_tokens=new_tokens, ignore_eos=True)

    began, cpu_s = time.perf_counter(), fleet.cpu_s()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(generate, prompts))
    return time.perf_counter() - began, fleet.cpu_s() - cpu_s


def cost(options: argparse.Namespace) -> None:
    tokens, new_tokens, ratios = options.tokens // 8, options.tokens // 32, []
    with ExitStack() as stack:
        fleets = mirrored, plain = Fleet(options, stack), Fleet(options, stack, "kv_mirror=false")
        mirrored.await_spare(0)
        for seed in range(1 + options.rounds):
            prompts = prompts_of(options.streams, tokens, seed)
            turns = fleets if seed % 2 else fleets[::-1]
            seconds = {fleet: throughput(fleet, prompts, new_tokens) for fleet in turns}
            ratios.append([a / b for a, b in zip(seconds[mirrored], seconds[plain], strict=True)])
        mirrored.await_spare(0)
    print(f"the mirror, under {options.streams} streams of {tokens} + {new_tokens} tokens, adds")
    for name, each in zip(("time", "CPU time"), zip(*ratios[1:], strict=True), strict=True):
        median, low, high = (statistic(each) - 1 for statistic in (statistics.median, min, max))
        print(f"  {median:.1%} of {name} in the median round ({low:.1%} to {high:.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART")
    add_cluster_options(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=1024, help="of each prompt")
    parser.add_argument("--kills", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7, help="for the mirror's cost")
    parser.add_argument("--memory", default="3GiB", help="of each worker")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")

    short_s = pause(options) if "pause" in options.parts else None
    if "long" in options.parts:
        with loaded(options, LONGER * options.tokens) as (fleet, load):
            long_s = kills(options, fleet, load)
        if short_s:
            print(f"  and {long_s / short_s:.2f} times that with the shorter contexts")
    if "cost" in options.parts:
        cost(options)


if __name__ == "__main__":
    main()
