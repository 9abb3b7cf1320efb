"""What a draft model does for chat answers, and what it costs other workloads.

    python benchmarks/drafts.py --model large.gguf --draft HuggingFaceTB/SmolLM2-135M-Instruct \\
        --peer 'llama-server --model large.gguf --port {port}'

One cluster has the draft, and one has no speculation at all. They and any peers take turns on
each question, over HTTP and greedily, while the others are paused. The figure for `chat` is tokens
decoded per second after the first; for the other workloads, all tokens per second.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from servers import Ours, Server, add_cluster_options, free_ports

from ftclient import load
from ftclient.stage_load import drafts_between
from ftcluster import linux
from ftcluster.errors import UserError, exit_on_user_error

_OURS, _PLAIN = "with the draft", "no speculation"


def in_turns(sides: dict[str, Server], number: int) -> list[tuple[str, Server]]:
    """Each goes first in its turn, so that a drift in the machine's speed favours none."""
    order = list(sides.items())
    first = number % len(order)
    return order[first:] + order[:first]


def chat(sides: dict[str, Server], questions: list[list[int]], vocab_size: int) -> dict[str, float]:
    workload = load.CHAT._replace(requests=1)
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for number, question in enumerate(questions):
        for name, side in in_turns(sides, number):
            with side.resumed():
                figures = load.run(workload, side.send, vocab_size, [question])
            speeds[name].append(figures.decoded_per_s or 0)
    return {name: statistics.harmonic_mean(each) for name, each in speeds.items()}


def throughput(
    sides: dict[str, Server], workload: load.Workload, rounds: int, vocab_size: int
) -> dict[str, float]:
    speeds: dict[str, list[float]] = {name: [] for name in sides}
    for number in range(rounds):
        for name, side in in_turns(sides, number):
            with side.resumed():
                speeds[name].append(load.run(workload, side.send, vocab_size).tokens_per_s)
    return {name: statistics.median(each) for name, each in speeds.items()}


def show(workload: str, speeds: dict[str, float]) -> None:
    print(f"{workload}: {speeds[_OURS]:.1f} tokens/s {_OURS}", flush=True)
    for name, speed in speeds.items():
        if name != _OURS:
            print(f"  {speeds[_OURS] / speed:.2f}x the {speed:.1f} of {name}", flush=True)


def measure(options: argparse.Namespace, stack: ExitStack) -> None:
    peers: dict[str, Server] = {}
    for command, port in zip(options.peer, free_ports(len(options.peer)), strict=True):
        peers[command] = stack.enter_context(Server(port, command.replace("{port}", str(port))))
        peers[command].pause()
    plain = stack.enter_context(Ours(options, "speculation=false"))
    plain.pause()
    ours = stack.enter_context(Ours(options, f"draft_model={options.draft}"))
    vocab_size, questions = ours.client.model().vocab_size, load.questions(ours.client)
    before = ours.client.status()
    ours.pause()

    clusters: dict[str, Server] = {_OURS: ours, _PLAIN: plain}
    for side in (clusters | peers).values():
        with side.resumed():
            load.run(load.WARM_UP, side.send, vocab_size)
    print(linux.processor_name())
    for name in options.workloads:
        if name != "chat":
            show(name, throughput(clusters, load.WORKLOADS[name], options.rounds, vocab_size))
            continue
        show(name, chat(clusters | peers, questions[: options.questions], vocab_size))
        with ours.resumed():
            drafts = drafts_between(before, ours.client.status())
        print(f"  {drafts.draft_tokens_accepted} of {drafts.draft_tokens} draft tokens accepted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    names = ["chat", *load.WORKLOADS]
    parser.add_argument("workloads", nargs="*", default=["chat"], help=f"any of {', '.join(names)}")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", action="append", default=[], help="a command, with {port}")
    parser.add_argument("--questions", type=int, default=len(load.QUESTIONS), help="for chat")
    parser.add_argument("--rounds", type=int, default=3, help="for the other workloads")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(names):
        raise UserError(f"there is no workload {unknown.pop()!r}: name any of {', '.join(names)}")
    if min(options.questions, options.rounds) < 1:
        raise UserError("--questions and --rounds must be at least 1")
    with ExitStack() as stack:
        measure(options, stack)


if __name__ == "__main__":
    with exit_on_user_error(Path(sys.argv[0]).name):
        main()
