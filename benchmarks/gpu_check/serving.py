"""Tiny random checkpoints on one and two workers, with an early stop and a failover."""

import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_check.fleet import Answer, Fleet, worst_error
from benchmarks.gpu_check.table import Line, checked
from ftcluster.v1.inference_pb2 import FINISH_REASON_END_ID
from tests.support.checkpoints import tiny_checkpoint

# A family, its settings, and the error allowed in a log-probability. A wrong token errs by over 5.
_MODELS = [
    ("gpt2", {"dtype": "float32"}, 1e-3),
    ("llama", {"dtype": "bfloat16"}, 0.5),
    ("bloom", {"dtype": "float16"}, 0.1),
    ("gptj", {"dtype": "float16"}, 0.1),
    ("mistral", {"dtype": "float16"}, 0.1),
    ("qwen3", {"dtype": "float16", "quantization": "int8"}, 1.0),
]
_PROMPT_LENGTHS = (1, 21, 70, 300)  # the last is too long for a graph
_LONG = 30_000  # tokens: no stream gets this far before its worker is killed


def serve_families(gpu: int | None, folder: Path) -> Iterator[Line]:
    llama = tiny_checkpoint("llama", folder / "long", max_position_embeddings=_LONG + 100)
    limits = {"kv_cache_tokens": 2 * _LONG, "prefix_cache": False, "speculation": False}
    with Fleet(gpu, folder, llama, workers=2, **limits) as fleet:
        yield _stop_early(fleet)
        for family, settings, tolerance in _MODELS[: 2 if gpu is None else None]:
            model = tiny_checkpoint(family, folder / family)
            for stages in (1, 2):
                fleet.restart_coordinator(model=model, stages=stages, speculation=True, **settings)
                error = worst_error(_reference(model), _answers(fleet))
                subject = f"{family}, {', '.join(settings.values())}, {stages} of 2 workers"
                yield checked(subject, _described(error, tolerance), error <= tolerance)
        fleet.restart_coordinator(model=llama, dtype="float32", quantization="none", **limits)
        yield _fail_over(fleet, llama)


def _answers(fleet: Fleet) -> list[Answer]:
    def answer(length: int) -> Answer:
        prompt = _prompt(length)
        return Answer(prompt, fleet.generate(prompt, max_new_tokens=24).logprobs)

    with ThreadPoolExecutor(len(_PROMPT_LENGTHS)) as pool:
        return list(pool.map(answer, _PROMPT_LENGTHS))


def _stop_early(fleet: Fleet) -> Line:
    """These are the fleet's first requests, so the stages' counters hold nothing else."""
    prompt = _prompt(21)
    tokens = list(fleet.generate(prompt, max_new_tokens=5).token_ids)
    ending = {"ignore_eos": True, "end_ids": tokens[-1:]}
    stopped = fleet.generate(prompt, max_new_tokens=900, stopping=ending)
    fleet.wait_until(lambda status: all(w.stops_received == 2 for w in status.workers))
    fleet.wait_clean()

    length = tokens.index(tokens[-1]) + 1
    computed = [stage.tokens_computed - (len(prompt) + 4) for stage in fleet.stages()]
    ended = stopped.finish_reason == FINISH_REASON_END_ID and stopped.token_ids == tokens[:length]
    needed = len(prompt) + length - 1
    result = f"end id at token {length} of 900: stages computed {computed}, of {needed} needed"
    return checked("Early stop", result, ended and computed == [needed] * 2)


def _fail_over(fleet: Fleet, model: Path) -> Line:
    prompt = _prompt(21)
    stream = fleet.stream(prompt, max_new_tokens=_LONG)
    sampled = list(next(stream).outputs[0].logprobs)
    fleet.workers.pop(fleet.stages()[-1].name).end()
    recovered = fleet.wait_until(lambda status: status.failovers and status.ready)
    while len(sampled) < recovered.tokens_generated + 24:
        sampled += next(stream).outputs[0].logprobs
    stream.cancel()
    error = worst_error(_reference(model), [Answer(prompt, sampled)])
    return checked("Failover in a stream", _described(error, 2e-3), error <= 2e-3)


def _prompt(length: int) -> list[int]:
    return random.Random(length).choices(range(500), k=length)


def _reference(model: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def _described(error: float, tolerance: float) -> str:
    return f"log-probabilities within {error:.2g} of transformers' (limit {tolerance:g})"
