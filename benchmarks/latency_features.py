"""What the prefix cache and speculation do for one stream.

    python benchmarks/latency_features.py [--set local_workers=2]

Two clusters take turns, one with speculation and one without, while the other is paused.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from servers import Ours, add_cluster_options

import ftclient
from ftclient.load import random_prompt
from ftcluster.errors import UserError, exit_on_user_error

_PREFIX_TOKENS, _QUESTION_TOKENS, _NEW_TOKENS = 1024, 16, 128
_PASSAGE = (
    "The ferry leaves the north pier at a quarter past six, provided that the wind stays below "
    "thirty knots. Passengers with bicycles should board first and lash them to the rail behind "
    "the wheelhouse. Tea is served once the boat has cleared the harbour wall, and the crossing "
    "takes about ninety minutes. On the island, a bus meets every sailing except the last one on "
    "Sundays, so late travellers ought to book a taxi from the post office. Dogs travel free, but "
    "they must stay on deck and away from the lambs that are shipped to market each September. "
    "Anyone who misses the evening boat can ask for a bed at the lighthouse keeper's cottage."
)
_TASKS: dict[str, tuple[str, ftclient.Settings]] = {
    "copies its prompt": (
        f"Repeat this text exactly, word for word:\n\n{_PASSAGE}",
        {"temperature": 0},
    ),
    "repeats nothing": (
        "Tell a long story about a voyage.",
        {"temperature": 1, "seed": 1, "presence_penalty": 2},
    ),
}


def first_token_s(client: ftclient.Client, prompt: list[int]) -> float:
    began = time.perf_counter()
    client.generate(prompt, max_new_tokens=1)
    return time.perf_counter() - began


def measure_prefix_cache(client: ftclient.Client, rounds: int) -> None:
    vocab_size, fresh, repeated = client.model().vocab_size, [], []
    for _ in range(rounds):
        prefix = random_prompt(_PREFIX_TOKENS, vocab_size)
        fresh.append(first_token_s(client, prefix + random_prompt(_QUESTION_TOKENS, vocab_size)))
        repeated.append(first_token_s(client, prefix + random_prompt(_QUESTION_TOKENS, vocab_size)))
    slow, quick = statistics.median(fresh), statistics.median(repeated)
    print(
        f"first token after a prefix of {_PREFIX_TOKENS} tokens and {_QUESTION_TOKENS} new ones: "
        f"{slow * 1e3:.0f} ms fresh, {quick * 1e3:.0f} ms repeated, {slow / quick:.1f}x",
        flush=True,
    )


def decode(client: ftclient.Client, task: str) -> tuple[float, list[int]]:
    """Tokens per second after the first, and the tokens."""
    question, sampling = _TASKS[task]
    settings = ftclient.Settings(max_new_tokens=_NEW_TOKENS, ignore_eos=True) | sampling
    stream = client.stream([{"role": "user", "content": question}], **settings)
    first = list(next(stream).outputs[0].token_ids)
    began = time.perf_counter()
    rest = [token for response in stream for token in response.outputs[0].token_ids]
    return len(rest) / (time.perf_counter() - began), first + rest


def measure_speculation(on: Ours, off: Ours, task: str, rounds: int) -> None:
    speeds: dict[Ours, list[float]] = {on: [], off: []}
    answers = {}
    for number in range(rounds):
        for side in (off, on) if number % 2 else (on, off):
            with side.resumed():
                speed, answers[side] = decode(side.client, task)
            speeds[side].append(speed)
    quick, slow = statistics.median(speeds[on]), statistics.median(speeds[off])
    print(
        f"an answer that {task}: {slow:.1f} tokens/s without speculation, {quick:.1f} with it, "
        f"{quick / slow:.3f}x; the tokens {'agree' if answers[on] == answers[off] else 'DIFFER'}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_cluster_options(parser)
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the median of these")
    options = parser.parse_args()
    if options.rounds < 1:
        raise UserError("--rounds must be at least 1")

    with Ours(options, "speculation=true") as on:
        measure_prefix_cache(on.client, options.rounds)
        on.pause()
        with Ours(options, "speculation=false") as off:
            off.pause()
            for task in _TASKS:
                measure_speculation(on, off, task, options.rounds)


if __name__ == "__main__":
    with exit_on_user_error(Path(sys.argv[0]).name):
        main()
