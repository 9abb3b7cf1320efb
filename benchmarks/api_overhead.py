"""What sampling costs against greedy decoding, and OpenAI's route against gRPC.

    python benchmarks/api_overhead.py [--set local_workers=2] [solo] [batch]

The three ways take turns on one cluster, and each ratio is the median of those within a round.
Speculation is off, since it would favour whichever way repeats itself the most.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from servers import Ours, add_cluster_options

import ftclient
from ftclient import load
from ftcluster.errors import UserError, exit_on_user_error

_BASELINE = "gRPC, greedy"
_GREEDY = ftclient.Settings(temperature=0)
_SAMPLED = ftclient.Settings(
    temperature=0.8,
    top_k=0,
    top_p=0.9,
    repetition_penalty=1.1,
    presence_penalty=0.5,
    frequency_penalty=0.5,
)


def over_grpc(
    client: ftclient.Client, sampling: ftclient.Settings, prompt: list[int], new_tokens: int
) -> Iterator[int]:
    settings = ftclient.Settings(max_new_tokens=new_tokens, ignore_eos=True) | sampling
    return (len(response.outputs[0].token_ids) for response in client.stream(prompt, **settings))


def measure(server: Ours, name: str, rounds: int) -> None:
    ways: dict[str, load.Send] = {
        _BASELINE: partial(over_grpc, server.client, _GREEDY),
        "gRPC, top-p and penalties": partial(over_grpc, server.client, _SAMPLED),
        "OpenAI, greedy": server.send,
    }
    run = partial(load.run, vocab_size=server.client.model().vocab_size)
    for send in ways.values():
        run(load.WARM_UP, send)

    workload, order = load.WORKLOADS[name], list(ways)
    speeds: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(rounds):
        for way in order:
            figures = run(workload, ways[way])
            decoded = figures.decoded_per_s if workload.clients == 1 else None
            speeds[way].append(decoded or figures.tokens_per_s)
        order.append(order.pop(0))

    unit = "decoded after the first" if workload.clients == 1 else "in and out"
    print(f"{name}: tokens/s {unit}, and against the first line")
    for way, its in speeds.items():
        ratios = [speed / base for speed, base in zip(its, speeds[_BASELINE], strict=True)]
        print(
            f"  {way:26} {statistics.median(its):8.1f}  {statistics.median(ratios):.3f}x "
            f"({min(ratios):.3f} to {max(ratios):.3f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.add_argument("workloads", nargs="*", default=["solo", "batch"], metavar="WORKLOAD")
    parser.add_argument("--rounds", type=int, default=6, help="each figure is the median of these")
    options = parser.parse_args()
    if options.rounds < 1:
        raise UserError("--rounds must be at least 1")
    if not {"solo", "batch"}.issuperset(options.workloads):
        raise UserError("a workload is solo or batch")

    with Ours(options, "speculation=false") as server:
        for name in options.workloads:
            measure(server, name, options.rounds)


if __name__ == "__main__":
    with exit_on_user_error(Path(sys.argv[0]).name):
        main()
