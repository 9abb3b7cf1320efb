"""Measures the machine's limits, then runs ftcluster and a peer in turn, and prints the ratios.

    python benchmarks/compare.py --set speculation=false --peer-name llama.cpp \\
        --peer-command 'llama-server --model model.gguf --parallel 16 --port {port}'

A peer is any server with /health, /v1/models and a streaming /v1/completions that takes token ids.
One client measures both sides over HTTP, while the side that waits is paused. The figure for
`solo` is tokens decoded per second after the first; for the others, all tokens per second.
FT_KERNELS and the rest of the environment reach both sides.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import chart
from servers import Ours, Server, add_cluster_options, free_ports

from ftclient import load
from ftcluster import linux
from ftcluster.errors import exit_on_user_error


def measure_limits() -> dict[str, Any]:
    source = Path(__file__).with_name("limits.cc")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limits")
        flags = ["-std=c++20", "-O3", "-march=native", "-pthread", "-o", str(program)]
        subprocess.run([os.environ.get("CXX", "c++"), source, *flags], check=True)
        return {"processor": linux.processor_name(), **json.loads(subprocess.check_output(program))}


def alternate(
    sides: dict[str, Server], name: str, rounds: int, vocab_size: int
) -> dict[str, list[load.Figures]]:
    """The sides take turns to go first, so that a drift in the machine's speed favours neither."""
    runs: dict[str, list[load.Figures]] = {side: [] for side in sides}
    for number in range(rounds):
        for side in reversed(sides) if number % 2 else sides:
            with sides[side].resumed():
                load.run(load.WARM_UP, sides[side].send, vocab_size)
                runs[side].append(load.run(load.WORKLOADS[name], sides[side].send, vocab_size))
    return runs


def side_result(name: str, runs: list[load.Figures]) -> dict[str, Any]:
    scores = [(run.decoded_per_s or 0) if name == "solo" else run.tokens_per_s for run in runs]
    return {"median": statistics.median(scores), "scores": scores, "runs": list(map(asdict, runs))}


def describe(result: dict[str, Any]) -> str:
    return f"{result['median']:,.1f} ({min(result['scores']):,.1f} to {max(result['scores']):,.1f})"


def compare(options: argparse.Namespace) -> dict[str, Any]:
    limits = measure_limits()
    print(
        f"{limits['cores']} cores read {limits['bytes_per_s'] / 1e9:.1f} GB/s, and do "
        f"{limits['flops_per_s'] / 1e9:,.0f} GFLOP/s of {limits['operands']} dot products\n"
        f"tokens/s: the median (and range) of {options.rounds} runs\n"
        f"{'':9}{options.name:40}{options.peer_name:40}ratio",
        flush=True,
    )
    port = options.peer_port or free_ports(1)[0]
    command = options.peer_command and options.peer_command.replace("{port}", str(port))
    results = {}
    with Server(port, command) as peer:
        peer.pause()  # workers measure their speed as they start, and the split follows from it
        with Ours(options) as ours:
            vocab_size, workers = ours.client.model().vocab_size, ours.client.status().workers
            ours.pause()
            for name in options.workloads:
                runs = alternate({"ours": ours, "peer": peer}, name, options.rounds, vocab_size)
                us, them = side_result(name, runs["ours"]), side_result(name, runs["peer"])
                ratio = us["median"] / them["median"]
                results[name] = {"ours": us, "peer": them, "ratio": ratio}
                print(f"{name:9}{describe(us):40}{describe(them):40}{ratio:.2f}x", flush=True)
    stages = [{"layers": worker.layer_count, "kernels": worker.kernels} for worker in workers]
    return {
        "limits": limits,
        "model": options.model,
        "ours": {"name": options.name, "settings": options.set, "stages": stages},
        "peer": {"name": options.peer_name, "command": options.peer_command},
        "workloads": results,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ", ".join(load.WORKLOADS)
    parser.add_argument("workloads", nargs="*", default=load.WORKLOADS, help=f"any of {names}")
    add_cluster_options(parser)
    peer = parser.add_mutually_exclusive_group(required=True)
    peer.add_argument("--peer-port", type=int, help="of a peer that runs already, and never pauses")
    peer.add_argument("--peer-command", help="a shell command that serves on {port}")
    parser.add_argument("--name", default="ftcluster", help="our label in the results")
    parser.add_argument("--peer-name", default="peer", help="the peer's")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each workload on each side")
    parser.add_argument("--json", type=Path, help="write every run's figures here")
    parser.add_argument("--svg", type=Path, help="write a chart here")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(load.WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()!r}: name any of {names}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.peer_command is not None and "{port}" not in options.peer_command:
        parser.error("--peer-command must say where the port goes, as in --port {port}")

    report = compare(options)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.svg:
        options.svg.write_text(chart.draw([report]))


if __name__ == "__main__":
    with exit_on_user_error(Path(sys.argv[0]).name):
        main()
