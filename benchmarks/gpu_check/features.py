"""Drafts, constraints and long contexts, on tiny random checkpoints."""

import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import load_file, save_file

from benchmarks.gpu_check.device import device_of
from benchmarks.gpu_check.fleet import Fleet, growth, prompt_of
from benchmarks.gpu_check.models import WIDE
from benchmarks.gpu_check.reference import compared, load_reference
from benchmarks.gpu_check.table import Line, checked
from ftcluster.v1.inference_pb2 import FINISH_REASON_END_ID
from tests.support.checkpoints import tiny_checkpoint

_SPLITS = {2: "two stages", 1: "one stage"}
_DRAFT_ROUNDS = 5  # at most. On a busy host, a worker may find for a while that drafts do not pay.
_ENOUGH_DRAFTS = 24  # prompt lookup alone gets about 2 accepted in a round

_SCHEMA = {"type": "array", "items": {"enum": ["red", 7]}, "minItems": 5, "maxItems": 5}
_REGEX = r"([0-9]{2}[a-f]-){6}"
_CHOICES = ["the rain", "the train", "été"]


def _fits_schema(text: str) -> bool:
    try:
        items = json.loads(text)
    except ValueError:
        return False
    return isinstance(items, list) and len(items) == 5 and all(x in ("red", 7) for x in items)


# A request's field, its value, and what an output must pass.
_CONSTRAINTS: list[tuple[str, object, Callable[[str], object]]] = [
    ("json_schema", json.dumps(_SCHEMA), _fits_schema),
    ("regex", _REGEX, re.compile(_REGEX).fullmatch),
    ("choices", {"texts": _CHOICES}, _CHOICES.__contains__),
]


def draft(fleet: Fleet, folder: Path) -> Iterator[Line]:
    """A worker drafts only where that pays, so the model is deep, and on a GPU deeper still."""
    model, small = _model_and_draft(folder, layers=12 if fleet.gpu is None else 96)
    reference = load_reference(model, device_of(fleet.gpu))
    for stages, split in _SPLITS.items():
        before = fleet.serve(model, stages, [fleet.gpu] * 2, draft_model=small, dtype="float16")
        answers = []
        for _ in range(_DRAFT_ROUNDS):
            answers += [fleet.answer(prompt_of(9), tokens=128), *fleet.answers()]
            after = fleet.counters()
            if (kept := sum(growth("draft_tokens_accepted", before, after))) >= _ENOUGH_DRAFTS:
                break
        yield compared(f"A draft model, {split}", reference, answers, 0.2)
        tried = sum(growth("draft_tokens", before, after))
        result = f"{kept} of {tried} accepted (at least {_ENOUGH_DRAFTS})"
        yield checked(f"Its tokens, {split}", result, kept >= _ENOUGH_DRAFTS)


def constrain(fleet: Fleet, folder: Path) -> Iterator[Line]:
    """Masked rows share steps with free ones, which must not notice."""

    def check(field: str, value: object, accepts: Callable[[str], object]) -> Line:
        valid, temperatures = 0, (0, 1, 1, 2)
        for seed, temperature in enumerate(temperatures):
            spaces = dict.fromkeys(b" \t\r\n", -100)  # or a random model spends its tokens on them
            sampling = {"temperature": temperature, "seed": seed, "logit_bias": spaces}
            settings = {"sampling": sampling, "stopping": {}, "max_new_tokens": 200, field: value}
            output = fleet.generate(prompt_of(5 + seed), **settings)
            valid += output.finish_reason == FINISH_REASON_END_ID and bool(accepts(output.text))
        result = f"{valid} of {len(temperatures)} outputs are valid, greedy and sampled"
        return checked(field, result, valid == len(temperatures))

    model = tiny_checkpoint("llama", folder / "model")
    fleet.serve(model, dtype="float16")
    with ThreadPoolExecutor(len(_CONSTRAINTS)) as pool:
        constrained = [pool.submit(check, *constraint) for constraint in _CONSTRAINTS]
        free = fleet.answer(prompt_of(21), tokens=200)
        yield from (future.result() for future in constrained)
    yield compared("A free stream beside them", load_reference(model), [free], 0.3)


def read_long_prompts(fleet: Fleet, folder: Path) -> Iterator[Line]:
    """Attention is made sharp, or so many random values would average out, whichever were read."""
    length, others = (2500, 3) if fleet.gpu is None else (32_000, 63)
    model = tiny_checkpoint("llama", folder / "model", max_position_embeddings=length + 64, **WIDE)
    _scale(model, r"q_proj", 2.0)
    reference = load_reference(model, device_of(fleet.gpu))
    for stages, split in _SPLITS.items():
        fleet.serve(model, stages, dtype="float16", prefix_cache=False)
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(fleet.answer, prompt_of(length), tokens=64)
            short = fleet.answers(range(1, 1 + others))
            while not long.done():  # so that some share the long row's steps
                short = fleet.answers(range(1, 1 + others))
        subject = f"A prompt of {length} among {others} short, {split}"
        yield compared(subject, reference, [long.result(), *short], 1.0)


def _model_and_draft(folder: Path, layers: int) -> tuple[Path, Path]:
    """The draft is the model's first layer, and the others add little, so it is often right."""
    model = tiny_checkpoint("llama", folder / "model", **WIDE | {"num_hidden_layers": layers})
    _scale(model, r"layers\.[1-9]\d*\..*(o_proj|down_proj)", 0.1 / layers**0.5)
    small = tiny_checkpoint("llama", folder / "draft", **WIDE | {"num_hidden_layers": 1})
    weights = load_file(model / "model.safetensors")
    names = list(load_file(small / "model.safetensors"))
    save_file({name: weights[name] for name in names}, small / "model.safetensors")
    return model, small


def _scale(model: Path, names: str, factor: float) -> None:
    path = model / "model.safetensors"
    weights = {
        name: weight * (factor if re.search(names, name) else 1)
        for name, weight in load_file(path).items()
    }
    save_file(weights, path)
