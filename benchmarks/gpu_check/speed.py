"""Llama-3-8B and GPT 6.7B, timed at the client, beside transformers and the card's own limits."""

import gc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.device import Limits, best_seconds, device_of, measure_limits, second_card
from benchmarks.gpu_check.fleet import Answer, Fleet
from benchmarks.gpu_check.reference import compared
from benchmarks.gpu_check.shapes import GPT_6_7B, LLAMA_3_8B, RandomModel, Shape
from benchmarks.gpu_check.table import Line, against_target
from ftclient import load
from ftclient.load import Figures, Workload
from ftcluster.spec import BLOCK_TOKENS
from ftcluster.v1.admin_pb2 import ClusterStatus

_SOLO, _BATCH, _PROMPT = Workload(1, 128, 128), Workload(32, 128, 128), Workload(1, 4096, 1)
_GPT_GUIDE = Workload(1, 512, 32), Workload(16, 512, 32)  # as in FasterTransformer's
_SETTINGS = {"prefix_cache": False, "speculation": False, "kv_cache_tokens": 16_384}
_TOLERANCE = 0.5  # for a log-probability, with both sides in 16 bits; a wrong token errs by about 2


class Trial:
    """One shape on one fleet. The workers have left the card before transformers takes it."""

    def __init__(self, shape: Shape, fleet: Fleet, folder: Path) -> None:
        self.device = device_of(fleet.gpu)
        self.model = RandomModel(shape, self.device)
        self._checkpoint = self.model.save(folder / "model")
        self._fleet = fleet
        self._vocabulary = self.model.config.vocab_size
        self._rounds = 1 if fleet.gpu is None else 3

    def sized(self, workload: Workload) -> Workload:
        clients, prompt, new, _ = workload
        toy = Workload(clients, prompt // 8, -(-new // 8))
        return toy if self._fleet.gpu is None else workload

    def serve(self, **settings: Any) -> ClusterStatus:
        _free_the_card()
        return self._fleet.serve(self._checkpoint, **_SETTINGS, **settings)

    def ours(self, workload: Workload) -> Figures:
        """The median round, after one that warms up."""

        def send(prompt: list[int], new_tokens: int) -> Iterator[int]:
            for response in self._fleet.stream(prompt, max_new_tokens=new_tokens, logprobs=False):
                yield sum(len(output.token_ids) for output in response.outputs)

        rounds = [load.run(workload, send, self._vocabulary) for _ in range(1 + self._rounds)]
        return sorted(rounds[1:], key=lambda figures: figures.seconds)[self._rounds // 2]

    def answers(self, longest: int) -> list[Answer]:
        """Alone and in a batch, which take different kernels."""
        return [*self._fleet.answers([longest]), *self._fleet.answers(range(1, 21))]

    def peer(self, int4: bool = False) -> Any:
        self._fleet.close()
        _free_the_card()
        return self.model.in_transformers(int4)

    def beside_transformers(
        self, ours: dict[Workload, Figures], answers: list[Answer]
    ) -> Iterator[Line]:
        peer = self.peer()
        yield compared("Output", peer, answers, _TOLERANCE)
        for (clients, prompt, new, _), figures in ours.items():
            ids = torch.randint(self._vocabulary, (clients, prompt), device=self.device)
            options = {"min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
            generate = partial(peer.generate, ids, attention_mask=torch.ones_like(ids), **options)
            own_s, peer_s = figures.seconds, best_seconds(generate)
            result = f"{own_s * 1e3:,.0f} ms; transformers {peer_s * 1e3:,.0f} ms"
            subject = f"{clients} x ({prompt} in, {new} out)"
            yield Line(subject, f"{result}: {peer_s / own_s:.1f}x")


def time_llama(fleet: Fleet, folder: Path) -> Iterator[Line]:
    limits = measure_limits(device_of(fleet.gpu))
    yield from limits.lines()
    trial = Trial(LLAMA_3_8B, fleet, folder)
    workloads = solo, batch, prompt = [trial.sized(each) for each in (_SOLO, _BATCH, _PROMPT)]
    status = trial.serve()
    ours = {workload: trial.ours(workload) for workload in workloads}
    yield _decoding(solo, ours[solo], status, limits, target=0.8)
    yield _decoding(batch, ours[batch], status, limits, target=0.7)
    yield _prefill(prompt.prompt_tokens, ours[prompt].seconds, trial.model, limits)
    answers, whole = trial.answers(prompt.prompt_tokens), ours[solo].decoded_per_s

    trial.serve(quantization="int4")
    rate = trial.ours(solo).decoded_per_s
    result = f"{rate:,.0f} tokens/s"
    yield against_target("Decoding at batch 1 in int4", result, rate / whole, "bfloat16", 2.2)
    rounded = trial.answers(prompt.prompt_tokens)

    cards = fleet.gpu, second_card(fleet.gpu)
    split = f"Two stages on {'one card' if cards[0] == cards[1] else 'two cards'}"
    trial.serve(stages=2, cards=cards)
    rate = trial.ours(solo).decoded_per_s
    result = f"{rate:,.0f} tokens/s"
    yield against_target(f"{split}, batch 1", result, rate / whole, "one stage", 0.9)
    seconds = trial.ours(prompt).seconds
    result = f"{seconds * 1e3:,.0f} ms: {ours[prompt].seconds / seconds:.2f}x one stage's speed"
    yield Line(f"{split}, a prompt of {prompt.prompt_tokens}", result)
    answers += trial.answers(prompt.prompt_tokens)

    yield from trial.beside_transformers(ours, answers)
    yield compared("Output in int4", trial.peer(int4=True), rounded, _TOLERANCE)


def time_gpt(fleet: Fleet, folder: Path) -> Iterator[Line]:
    trial = Trial(GPT_6_7B, fleet, folder)
    trial.serve()
    ours = {workload: trial.ours(workload) for workload in map(trial.sized, _GPT_GUIDE)}
    yield from trial.beside_transformers(ours, trial.answers(longest=700))


def _decoding(
    workload: Workload, figures: Figures, status: ClusterStatus, limits: Limits, target: float
) -> Line:
    (stage,) = status.workers
    token_bytes = stage.kv_bytes / (status.kv_blocks_total * BLOCK_TOKENS)
    context = workload.prompt_tokens + workload.new_tokens / 2
    rate = figures.decoded_per_s * (stage.step_bytes + workload.clients * context * token_bytes)
    result = f"{workload.clients * figures.decoded_per_s:,.0f} tokens/s, {rate / 1e9:,.0f} GB/s"
    subject = f"Decoding at batch {workload.clients}"
    return against_target(subject, result, rate / limits.bytes_per_s, "the copy", target)


def _prefill(tokens: int, seconds: float, model: RandomModel, limits: Limits) -> Line:
    """The last layer is not counted, since a prompt skips most of it."""
    layers = model.config.num_hidden_layers
    attention = model.config.hidden_size * tokens  # half of it is masked
    rate = 2 * tokens * (layers - 1) * (model.layer_parameters / layers + attention) / seconds
    subject = f"A prompt of {tokens}"
    result = f"{tokens / seconds:,.0f} tokens/s, {rate / 1e12:,.1f} TFLOP/s"
    return against_target(subject, result, rate / limits.flops_per_s, "the matmul", 0.65)


def _free_the_card() -> None:
    gc.collect()
    torch.cuda.empty_cache()
