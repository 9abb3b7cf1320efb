"""The pause that a stream sees when a worker is killed or frozen, and a soak with many kills.

    python benchmarks/failover.py pause
    python benchmarks/failover.py soak [--requests 5000] [--kills 30]

Both run two stages and a spare, and fail if any stream differs from an undisturbed one.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from signal import SIGCONT, SIGKILL, SIGSTOP, Signals
from typing import Any

import psutil
from servers import Ours, add_cluster_options

from ftcluster.network import Address

WORKERS, FAILURE_TIMEOUT_S = 3, 5
SETTINGS = (
    *(f"local_workers={WORKERS}", "stages=2", f"failure_timeout_s={FAILURE_TIMEOUT_S}"),
    "kv_cache_tokens=4096",  # the prefix cache fills this early, so later growth is a leak
)

Asked = tuple[list[int], dict[str, Any]]


def stage_processes(ours: Ours) -> list[psutil.Process]:
    """Wait for the spare, and return the stages' processes, known by the ports they listen on."""
    while not ((status := ours.client.status()).ready and len(status.workers) == WORKERS):
        time.sleep(0.1)
    owners = {
        connection.laddr.port: process
        for process in ours.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    return [owners[Address.parse(w.address).port] for w in status.workers if w.HasField("stage")]


def tokens(ours: Ours, asked: Asked) -> Iterator[tuple[int, int, float]]:
    prompt, settings = asked
    with closing(ours.client.stream(prompt, logprobs=True, **settings)) as responses:
        for response in responses:
            for output in response.outputs:
                yield from ((output.index, token.id, token.logprob) for token in output.logprobs)


def pause(ours: Ours, _: argparse.Namespace) -> None:
    settings = {"max_new_tokens": 96, "ignore_eos": True, "temperature": 1.0, "seed": 1}
    asked = list(range(1000, 1128)), settings
    expected = list(tokens(ours, asked))

    def longest_gap(stage: int, number: Signals) -> float:
        victim, seen, times = stage_processes(ours)[stage], [], []
        for token in tokens(ours, asked):
            seen.append(token)
            times.append(time.perf_counter())
            if len(seen) == 32:
                victim.send_signal(number)
        if number == SIGSTOP:
            victim.send_signal(SIGCONT)
        assert seen == expected, "a stream changed"
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    for number in (SIGKILL, SIGSTOP):
        gaps = [longest_gap(stage, number) for stage in (0, 1) * 3]
        print(f"{number.name}: median {statistics.median(gaps):.2f} s, worst {max(gaps):.2f} s")
    print(f"failure_timeout_s is {FAILURE_TIMEOUT_S}")


def mixed_request(rng: random.Random) -> Asked:
    seeded = {"temperature": 0.9, "top_p": 0.9, "seed": rng.getrandbits(32)}
    greedy = {"temperature": 0}
    kinds = [greedy, seeded, seeded | {"n": 2}, {"beam_width": 2}, greedy | {"stop": [" the"]}]
    prompt = rng.choices(range(100, 30_000), k=rng.choice([3, 10, 20, 70]))
    return prompt, rng.choice(kinds) | {"max_new_tokens": rng.randint(1, 16)}


def soak(ours: Ours, options: argparse.Namespace) -> None:
    """Only the last stage is killed, so the first shows whether a worker's memory stays flat."""
    rng = random.Random(0)
    pool = [mixed_request(rng) for _ in range(200)]
    watched = {"coordinator": ours.processes()[0], "first stage": stage_processes(ours)[0]}

    def answer(asked: Asked, limit: int | None = None) -> set[tuple[int, int, int, float]]:
        """Each token with its place in its output. After `limit` tokens, the client cancels."""
        places = [itertools.count(), itertools.count()]
        heard = itertools.islice(tokens(ours, asked), limit)
        return {(next(places[token[0]]), *token) for token in heard}

    def holds(index: int, limit: int | None) -> bool:
        heard = answer(pool[index], limit)
        return heard <= expected[index] if limit else heard == expected[index]

    with ThreadPoolExecutor(32) as clients:
        expected, began = list(clients.map(answer, pool)), time.perf_counter()
        limits = rng.choices([None, 2], [4, 1], k=options.requests)
        memory, wrong = [], 0
        for wave in range(options.kills):
            victim, share = stage_processes(ours)[1], limits[wave :: options.kills]
            verdicts = clients.map(holds, rng.choices(range(len(pool)), k=len(share)), share)
            early = list(itertools.islice(verdicts, len(share) // 3))
            victim.kill()
            wrong += [*early, *verdicts].count(False)
            memory.append([process.memory_info().rss / 1e6 for process in watched.values()])

    print(
        f"{options.requests} requests, {limits.count(2)} of them cancelled, and "
        f"{ours.client.status().failovers} failovers in {time.perf_counter() - began:.0f} s: "
        f"{wrong} lost or changed"
    )
    for name, samples in zip(watched, zip(*memory, strict=True), strict=True):
        spread = ", ".join(f"{mb:.0f}" for mb in samples[:: max(1, (len(samples) - 1) // 4)])
        print(f"{name}, resident MB through the run: {spread}")
    assert not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["pause", "soak"])
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--kills", type=int, default=30)
    add_cluster_options(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    with Ours(options, *SETTINGS) as ours:
        {"pause": pause, "soak": soak}[options.what](ours, options)


if __name__ == "__main__":
    main()
