"""Real daemons on the card, and their answers."""

import itertools
import random
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ftcluster.v1.admin_pb2 import ClusterStatus
from ftcluster.v1.inference_pb2 import TokenLogprob
from tests.support.cluster import Cluster, Daemon

_PROMPT_LENGTHS = (1, 21, 70, 300)  # the last is too long for a graph
# A bounded cache lets several parts share the card.
_SETTINGS = {"kv_cache_tokens": 65_536, "failure_timeout_s": 60}


class Answer(NamedTuple):
    """A greedy one."""

    prompt: list[int]
    sampled: Sequence[TokenLogprob]


class Fleet(Cluster):
    """Its workers share the GPU, or the CPU if that is None. Nothing runs before `serve`."""

    def __init__(self, gpu: int | None, folder: Path) -> None:
        super().__init__(folder, None, **_SETTINGS)
        self.gpu, self._usual = gpu, self.settings
        self.cards: dict[str, int | None] = {}  # of each worker
        self._names = (f"w{number}" for number in itertools.count())

    def serve(
        self, model: Path, stages: int = 1, cards: Sequence[int | None] = (), **settings: Any
    ) -> ClusterStatus:
        """Start a coordinator with these settings, and wait until it serves.

        `cards` has one for each worker. By default each stage has a worker on the fleet's own.
        """
        if self.coordinator:
            self.coordinator.end()
        self._staff(list(cards or [self.gpu] * stages))
        self.settings = self._usual | {"model": model, "stages": stages} | settings
        self.start_coordinator()
        return self.wait_until(self._all_have_joined, timeout_s=3600)  # the part has its own limit

    def kill(self, name: str) -> None:
        self.workers.pop(name).end()
        del self.cards[name]

    def close(self) -> None:
        self.__exit__(None)
        self._staff([])

    def answer(self, prompt: list[int], tokens: int = 24) -> Answer:
        return Answer(prompt, self.generate(prompt, max_new_tokens=tokens).logprobs)

    def answers(self, lengths: Iterable[int] = _PROMPT_LENGTHS) -> list[Answer]:
        """To prompts of these lengths, all at once."""
        prompts = list(map(prompt_of, lengths))
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(self.answer, prompts))

    def _staff(self, missing: list[int | None]) -> None:
        """A worker takes long to start, so those that are on the right card stay."""
        for name, card in list(self.cards.items()):
            if card in missing:
                missing.remove(card)
            else:
                self.kill(name)
        for card, name in zip(missing, self._names, strict=False):
            device = ["--cpu", "--threads=1"] if card is None else [f"--gpu={card}"]
            command = [sys.executable, "-m", "ftworker", *device, f"--name={name}"]
            command += [f"--coordinator={self.settings['cluster_listen']}", "--listen=127.0.0.1:0"]
            command += [f"--cache-dir={self.folder / 'cache'}"]
            self.workers[name] = Daemon(command, self.folder / f"{name}.log", {})
            self.cards[name] = card

    def _all_have_joined(self, status: ClusterStatus) -> bool:
        for name, worker in self.workers.items():
            if worker.poll() is not None:
                last_words = worker.log.strip().rpartition("\n")[2]
                raise RuntimeError(f"{name} exited with status {worker.returncode}: {last_words}")
        return status.ready and len(status.workers) == len(self.workers)


def growth(counter: str, before: ClusterStatus, after: ClusterStatus) -> list[int]:
    """Of a WorkerStatus counter, on each worker that has a stage afterwards."""
    then = {worker.name: getattr(worker, counter) for worker in before.workers}
    stages = (worker for worker in after.workers if worker.HasField("stage"))
    return [getattr(worker, counter) - then[worker.name] for worker in stages]


def prompt_of(length: int) -> list[int]:
    return random.Random(length).choices(range(500), k=length)
