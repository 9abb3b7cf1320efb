"""What a JSON schema costs: in speed, and in the gaps of a stream beside one that is compiled.

    python benchmarks/constraints.py [--rounds 5]

Runs with and without the schema alternate. Speculation is off, since it would gain more from an
output whose keys repeat than from free text.
"""

import argparse
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import grpc
from servers import Ours, add_cluster_options

import ftclient
from ftclient import load
from ftcluster.errors import UserError, exit_on_user_error

_PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "born": {"type": "string", "format": "date"},
    "about": {"type": "string"},
}
# No output is long enough to end, so every token is masked.
_SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
    "minItems": 50,
}
_QUIET_S = 3
_fresh = count()


def send(client: ftclient.Client, schema: Any, prompt: list[int], new_tokens: int) -> Iterator[int]:
    settings = ftclient.Settings(temperature=1, top_k=0, top_p=1, ignore_eos=True)
    if schema:
        settings["json_schema"] = schema
    for response in client.stream(prompt, max_new_tokens=new_tokens, **settings):
        yield sum(len(output.token_ids) for output in response.outputs)


def measure_speed(client: ftclient.Client, name: str, rounds: int) -> None:
    def speed(schema: Any) -> float:
        figures = load.run(load.WORKLOADS[name], partial(send, client, schema), vocab_size)
        return (figures.decoded_per_s or 0) if name == "solo" else figures.tokens_per_s

    vocab_size = client.model().vocab_size
    pairs = [(speed(None), speed(_SCHEMA)) for _ in range(rounds)]
    free, held = map(statistics.median, zip(*pairs, strict=True))
    costs = sorted(1 - with_it / without for without, with_it in pairs)
    print(
        f"{name}: {free:.1f} tokens/s free, {held:.1f} under a schema, which costs "
        f"{statistics.median(costs):.1%} (rounds: {costs[0]:.1%} to {costs[-1]:.1%})",
        flush=True,
    )


def large_schema(properties: int) -> dict[str, Any]:
    """One that no cache holds. Optional properties are the slowest to compile."""
    serial = next(_fresh)
    names = (f"field_{serial}_{n}" for n in range(properties))
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}}


def measure_neighbour(client: ftclient.Client, rounds: int) -> None:
    arrivals: list[float] = []
    enough = threading.Event()

    def listen() -> None:
        while not enough.is_set():
            arrivals.append(float("nan"))  # no gap spans two requests
            for _ in send(client, None, [1000], 256):
                arrivals.append(time.perf_counter())
                if enough.is_set():
                    break

    def report(what: str, began: float) -> None:
        gaps = [b - a for a, b in pairwise(arrivals[:]) if b >= began and b > a]
        usual, longest = 1e3 * statistics.median(gaps), 1e3 * max(gaps)
        print(f"a stream {what}: gaps of {usual:.0f} ms, and {longest:.0f} at most", flush=True)

    def ask(properties: int) -> str:
        try:
            client.generate([1000], max_new_tokens=1, json_schema=large_schema(properties))
        except ftclient.Error as error:
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            return "refused"
        return "served"

    with ThreadPoolExecutor(1) as pool:
        listening = pool.submit(listen)
        try:
            began = time.perf_counter()
            time.sleep(_QUIET_S)
            report("alone", began)
            for properties in (2000, 20_000):
                began = time.perf_counter()
                outcomes = " or ".join({ask(properties) for _ in range(rounds)})
                each_s = (time.perf_counter() - began) / rounds
                report(f"beside schemas of {properties} keys, {outcomes} in {each_s:.1f} s", began)
        finally:
            enough.set()
        listening.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the median of these")
    options = parser.parse_args()
    if options.rounds < 1:
        raise UserError("--rounds must be at least 1")

    with Ours(options, "speculation=false") as ours:
        client = ours.client
        load.run(load.WARM_UP, partial(send, client, _SCHEMA), client.model().vocab_size)
        for name in ("solo", "batch"):
            measure_speed(client, name, options.rounds)
        measure_neighbour(client, options.rounds)


if __name__ == "__main__":
    with exit_on_user_error(Path(sys.argv[0]).name):
        main()
