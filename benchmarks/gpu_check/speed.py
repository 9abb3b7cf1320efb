"""Llama-3-8B and GPT 6.7B, timed at the client, beside transformers and the card's own limits."""

import gc
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.fleet import Answer, Fleet, worst_error
from benchmarks.gpu_check.shapes import GPT_6_7B, LLAMA_3_8B, RandomModel, Shape
from benchmarks.gpu_check.table import Line, against_target, checked
from ftclient import load
from ftclient.load import Figures, Workload
from ftcluster.spec import BLOCK_TOKENS

_SOLO, _BATCH, _PROMPT = Workload(1, 128, 128), Workload(32, 128, 128), Workload(1, 4096, 1)
_GPT_GUIDE = Workload(1, 512, 32), Workload(16, 512, 32)  # as in FasterTransformer's
_SETTINGS = {"workers": 1, "prefix_cache": False, "speculation": False}
_TOLERANCE = 0.5  # for a log-probability, with both sides in 16 bits; a wrong token errs by over 2


class Trial:
    """One shape on one device. The workers have left the card before transformers takes it."""

    def __init__(self, shape: Shape, gpu: int | None) -> None:
        self.device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
        self.name = shape.name if gpu is not None else f"Toy {shape.name}"
        self.model = RandomModel(shape, self.device)
        self._gpu, self._vocabulary = gpu, self.model.config.vocab_size
        self._rounds = 1 if gpu is None else 3

    def sized(self, workload: Workload) -> Workload:
        clients, prompt, new, _ = workload
        return Workload(clients, prompt // 8, -(-new // 8)) if self._gpu is None else workload

    def fleet(self, folder: Path) -> Fleet:
        gc.collect()
        torch.cuda.empty_cache()
        return Fleet(self._gpu, folder, self.model.save(folder / "model"), **_SETTINGS)

    def ours(self, fleet: Fleet, workload: Workload) -> Figures:
        """The median round, after one that warms up."""

        def send(prompt: list[int], new_tokens: int) -> Iterator[int]:
            for response in fleet.stream(prompt, max_new_tokens=new_tokens, logprobs=False):
                yield sum(len(output.token_ids) for output in response.outputs)

        rounds = [load.run(workload, send, self._vocabulary) for _ in range(1 + self._rounds)]
        return sorted(rounds[1:], key=lambda figures: figures.seconds)[self._rounds // 2]

    def answers(self, fleet: Fleet) -> list[Answer]:
        """Alone and in a batch, which take different kernels."""

        def answer(length: int) -> Answer:
            prompt = load.random_prompt(length, self._vocabulary)
            return Answer(prompt, fleet.generate(prompt, max_new_tokens=16).logprobs)

        with ThreadPoolExecutor(20) as pool:
            return [answer(700), *pool.map(answer, range(1, 21))]

    def check(self, peer: Any, answers: list[Answer]) -> Line:
        error = worst_error(peer, answers)
        result = f"log-probabilities within {error:.2g} of transformers' (limit {_TOLERANCE})"
        return checked(f"{self.name}, output", result, error <= _TOLERANCE)

    def peer_seconds(self, peer: Any, workload: Workload) -> float:
        clients, prompt, new, _ = workload
        ids = torch.randint(self._vocabulary, (clients, prompt), device=self.device)
        options = {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
        mask = torch.ones_like(ids)
        return self.best_s(partial(peer.generate, ids, attention_mask=mask, **options), rounds=2)

    def best_s(self, work: Callable[[], torch.Tensor], rounds: int, repeats: int = 1) -> float:
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            for _ in range(repeats):
                result = work()
            result[0, 0].item()  # waits for the device
            times.append((time.perf_counter() - began) / repeats)
        return min(times)

    def limits(self) -> tuple[float, float]:
        """A copy's bytes a second, read plus written, and a bfloat16 product's FLOP a second."""
        side = 256 if self._gpu is None else 8192
        tall = torch.randn(8 * side, side, dtype=torch.bfloat16, device=self.device)
        copy_s = self.best_s(partial(torch.empty_like(tall).copy_, tall), rounds=4, repeats=20)
        product_s = self.best_s(lambda: tall[:side] @ tall[-side:].T, rounds=4, repeats=20)
        return 2 * tall.nbytes / copy_s, 2 * side**3 / product_s


def time_llama(gpu: int | None, folder: Path) -> Iterator[Line]:
    trial = Trial(LLAMA_3_8B, gpu)
    bytes_per_s, flops_per_s = trial.limits()
    yield Line("Copy bandwidth", f"{bytes_per_s / 1e9:,.0f} GB/s, read plus written")
    yield Line("bfloat16 matmul", f"{flops_per_s / 1e12:,.1f} TFLOP/s")

    workloads = solo, batch, prompt = [trial.sized(each) for each in (_SOLO, _BATCH, _PROMPT)]
    with trial.fleet(folder) as fleet:
        ours = {workload: trial.ours(fleet, workload) for workload in workloads}
        status, answers = fleet.status(), trial.answers(fleet)
        (stage,) = status.workers
        token_bytes = stage.kv_bytes / (status.kv_blocks_total * BLOCK_TOKENS)
        for workload, target in ((solo, 0.75), (batch, 0.65)):
            steps_per_s = ours[workload].decoded_per_s
            context = workload.prompt_tokens + workload.new_tokens / 2
            rate = steps_per_s * (stage.step_bytes + workload.clients * context * token_bytes)
            subject = f"{trial.name}, decoding at batch {workload.clients}"
            result = f"{workload.clients * steps_per_s:,.0f} tokens/s, {rate / 1e9:,.0f} GB/s"
            yield against_target(subject, result, rate / bytes_per_s, "the copy", target)

        tokens, config = prompt.prompt_tokens, trial.model.config
        attention = config.num_hidden_layers * config.hidden_size * tokens  # half of it is masked
        seconds = ours[prompt].seconds
        rate = 2 * tokens * (trial.model.layer_parameters + attention) / seconds
        subject = f"{trial.name}, a prompt of {tokens}"
        result = f"{tokens / seconds:,.0f} tokens/s, {rate / 1e12:,.1f} TFLOP/s"
        yield against_target(subject, result, rate / flops_per_s, "the matmul", 0.6)

        fleet.start_worker("w1")
        fleet.restart_coordinator(stages=2)
        split = trial.ours(fleet, solo).decoded_per_s
        subject, result = f"{trial.name}, two stages at batch 1", f"{split:,.0f} tokens/s"
        yield against_target(subject, result, split / ours[solo].decoded_per_s, "one stage", 0.9)
        answers += trial.answers(fleet)
    yield from _beside_transformers(trial, ours, answers)


def time_gpt(gpu: int | None, folder: Path) -> Iterator[Line]:
    trial = Trial(GPT_6_7B, gpu)
    with trial.fleet(folder) as fleet:
        ours = {workload: trial.ours(fleet, workload) for workload in map(trial.sized, _GPT_GUIDE)}
        answers = trial.answers(fleet)
    yield from _beside_transformers(trial, ours, answers)


def _beside_transformers(
    trial: Trial, ours: dict[Workload, Figures], answers: list[Answer]
) -> Iterator[Line]:
    peer = trial.model.in_transformers()
    yield trial.check(peer, answers)
    for workload, figures in ours.items():
        own_s, peer_s = figures.seconds, trial.peer_seconds(peer, workload)
        clients, prompt, new, _ = workload
        yield Line(
            f"{trial.name}, {clients} x ({prompt} in, {new} out)",
            f"{own_s * 1e3:,.0f} ms; transformers {peer_s * 1e3:,.0f} ms: {peer_s / own_s:.1f}x",
        )
