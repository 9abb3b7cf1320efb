"""Workloads, and the figures that they yield. Any server will do, over any protocol."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import NamedTuple

from ftclient import Client

# Asks for exactly so many tokens after a prompt, and yields the count in each piece that arrives.
Send = Callable[[list[int], int], Iterable[int]]


class Workload(NamedTuple):
    """The clients start together, and each sends its next request when the last has ended."""

    clients: int
    prompt_tokens: int
    new_tokens: int
    requests: int = 1  # from each client


WORKLOADS = {
    "solo": Workload(clients=1, prompt_tokens=128, new_tokens=64),
    "batch": Workload(clients=16, prompt_tokens=128, new_tokens=64),
    "prefill": Workload(clients=1, prompt_tokens=1024, new_tokens=1),
}
# Its prompts are QUESTIONS. A draft model can guess an answer to those, and not one to random ids.
CHAT = Workload(clients=1, prompt_tokens=0, new_tokens=128, requests=4)
QUESTIONS = (
    "Explain how vaccines train the immune system.",
    "What should I think about before I adopt a dog?",
    "How does a bank make money, and what can go wrong?",
    "Describe how the printing press changed Europe.",
    "Why do the seasons change? Explain it in detail.",
    "How can I get better at speaking in public?",
    "What happens between typing a web address and seeing the page?",
    "Compare travelling by train with flying, for a long holiday.",
)
WARM_UP = Workload(clients=1, prompt_tokens=8, new_tokens=4)


class Piece(NamedTuple):
    at: float
    tokens: int


class Trace(NamedTuple):
    sent_at: float
    pieces: list[Piece]


@dataclass(frozen=True)
class Spread:
    median: float
    p99: float


@dataclass(frozen=True)
class Figures:
    seconds: float
    tokens_per_s: float  # in and out, of all clients together
    decoded_per_s: float | None  # of one stream, after its first token
    first_token_s: Spread
    between_tokens_s: Spread | None


def run(
    workload: Workload, send: Send, vocab_size: int, prompts: Sequence[list[int]] = ()
) -> Figures:
    """The `prompts` take turns. With none, each is fresh, so that no prefix cache has a part."""
    given = cycle(prompts)
    start, abandoned = threading.Barrier(workload.clients), threading.Event()

    def client() -> list[Trace]:
        traces: list[Trace] = []
        start.wait()
        while len(traces) < workload.requests and not abandoned.is_set():
            prompt = next(given, None) or random_prompt(workload.prompt_tokens, vocab_size)
            traces.append(trace(send, prompt, workload.new_tokens))
        return traces

    pool = ThreadPoolExecutor(workload.clients)
    try:
        clients = [pool.submit(client) for _ in range(workload.clients)]
        return summarize(workload, [each for client in clients for each in client.result()])
    finally:
        abandoned.set()
        start.abort()
        pool.shutdown(wait=False)


def random_prompt(tokens: int, vocab_size: int) -> list[int]:
    """Vocabularies keep their special tokens at one end or the other."""
    return random.choices(range(vocab_size // 10, vocab_size - vocab_size // 10), k=tokens)


def questions(client: Client) -> list[list[int]]:
    """The prompts of CHAT, in the model's chat template."""
    return [client.tokenize([{"role": "user", "content": question}]) for question in QUESTIONS]


def trace(send: Send, prompt: list[int], new_tokens: int) -> Trace:
    sent_at = time.perf_counter()
    pieces = [Piece(time.perf_counter(), tokens) for tokens in send(prompt, new_tokens) if tokens]
    return Trace(sent_at, pieces)


def summarize(workload: Workload, traces: Sequence[Trace]) -> Figures:
    seconds = max(each.pieces[-1].at for each in traces) - min(each.sent_at for each in traces)
    # Tokens that arrive together share the wait for them.
    gaps = [
        (piece.at - earlier.at) / piece.tokens
        for each in traces
        for earlier, piece in pairwise(each.pieces)
        for _ in range(piece.tokens)
    ]
    return Figures(
        seconds=seconds,
        tokens_per_s=len(traces) * (workload.prompt_tokens + workload.new_tokens) / seconds,
        decoded_per_s=len(gaps) / sum(gaps) if gaps else None,
        first_token_s=_spread([each.pieces[0].at - each.sent_at for each in traces]),
        between_tokens_s=_spread(gaps) if gaps else None,
    )


def _spread(values: list[float]) -> Spread:
    """By nearest rank, so each figure is a wait that somebody had."""
    ranked = sorted(values)

    def percentile(percent: int) -> float:
        return ranked[math.ceil(len(ranked) * percent / 100) - 1]

    return Spread(median=percentile(50), p99=percentile(99))
