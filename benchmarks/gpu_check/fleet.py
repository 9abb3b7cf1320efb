"""Real daemons on one card, and transformers' opinion of what they generate."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ftcluster.v1.inference_pb2 import TokenLogprob
from tests.support.cluster import Cluster, Daemon


class Fleet(Cluster):
    """Its workers share the GPU, or the CPU if that is None."""

    def __init__(self, gpu: int | None, folder: Path, model: Path, **settings: Any) -> None:
        self._device = ["--cpu", "--threads=1"] if gpu is None else [f"--gpu={gpu}"]
        super().__init__(folder, model, failure_timeout_s=60, **settings)

    def __exit__(self, *failure: object) -> None:
        with redirect_stdout(sys.stderr):  # the daemons' logs, after a failure
            super().__exit__(*failure)

    def start_worker(self, name: str) -> None:
        command = [sys.executable, "-m", "ftworker", *self._device, f"--name={name}"]
        command += [f"--coordinator={self.settings['cluster_listen']}", "--listen=127.0.0.1:0"]
        self.workers[name] = Daemon(command, self.folder / f"{name}.log", {})

    def wait_ready(self, stages: int | None = None) -> Any:
        """A worker that has exited is not waited for."""

        def ready(status: Any) -> bool:
            for name, worker in self.workers.items():
                if worker.poll() is not None:
                    raise RuntimeError(f"{name} exited: {worker.log.splitlines()[-1:]}")
            return bool(status.ready)

        self.wait_until(ready, timeout_s=300)
        return super().wait_ready(stages)


class Answer(NamedTuple):
    """A greedy one."""

    prompt: list[int]
    sampled: Sequence[TokenLogprob]


@torch.inference_mode()
def worst_error(reference: Any, answers: Sequence[Answer]) -> float:
    """How far a token's log-probability is from the reference's for it, or for its best token.

    The reference reads the answer's own tokens, so a near tie does not spoil all that follows.
    """
    errors = []
    for prompt, sampled in answers:
        ids = torch.tensor([prompt + [sample.id for sample in sampled]], device=reference.device)
        expected = reference(ids[:, :-1]).logits[0, len(prompt) - 1 :].float().log_softmax(1)
        actual = expected.new_tensor([sample.logprob for sample in sampled])
        errors += [actual - expected.gather(1, ids[:, len(prompt) :].T)[:, 0]]
        errors += [actual - expected.amax(1)]
    return float(torch.cat(errors).abs().max())
