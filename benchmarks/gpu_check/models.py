"""Tiny random checkpoints of each kind, served by real daemons and compared with transformers.

A tolerance is the error allowed in a log-probability. In 16 bits it is a few times what
transformers itself errs by in that dtype. A wrong token errs by more than 5.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.fleet import Fleet, growth, prompt_of
from benchmarks.gpu_check.reference import compared, load_reference
from benchmarks.gpu_check.table import Line, Verdict, checked
from ftcluster.v1.inference_pb2 import FINISH_REASON_END_ID
from tests.support.checkpoints import tiny_checkpoint
from tests.support.packing import awq, fp8, gptq, write_packed

# Sizes that take the kernels which real models take.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 2}
_WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 256}
_WIDE_LATENTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32}
_WIDE_LATENTS |= {"v_head_dim": 32, "hidden_size": 128, "num_hidden_layers": 2}

# A family, its stages, its settings and its tolerance.
_FAMILIES = [
    ("gpt2", 1, {"dtype": "float32"}, 1e-3),
    ("bloom", 1, {"dtype": "float16"}, 0.1),
    ("mistral", 1, {"dtype": "float16"}, 0.1),
    ("gptj", 2, {"dtype": "float16"}, 0.1),
    ("qwen3_5_text", 2, {"dtype": "float16"}, 0.2),
    ("qwen3", 2, {"dtype": "float16", "quantization": "int8"}, 1.0),
]
_PACKED = {"GPTQ, 4 bits": gptq(4, 128), "FP8": fp8((128, 128)), "AWQ, 4 bits": awq(64)}
# What is shown, a family, its sizes and its tolerance.
_MIXTURES = [
    ("Latent attention and grouped experts", "deepseek_v3", _WIDE_LATENTS, 0.1),
    ("Experts", "qwen3_moe", _WIDE_EXPERTS, 0.1),
    ("Experts and sinks", "gpt_oss", {}, 0.4),
]


def serve_families(fleet: Fleet, folder: Path) -> Iterator[Line]:
    llama = tiny_checkpoint("llama", folder / "llama")
    fleet.serve(llama, stages=2, dtype="bfloat16", prefix_cache=False, speculation=False)
    yield _stop_early(fleet)
    yield compared("llama, bfloat16, two stages", load_reference(llama), fleet.answers(), 0.75)
    for family, stages, settings, tolerance in _FAMILIES:
        model = tiny_checkpoint(family, folder / family)
        fleet.serve(model, stages, cards=[fleet.gpu] * 2, **settings)
        subject = ", ".join([family, *settings.values(), *["two stages"] * (stages - 1)])
        yield compared(subject, load_reference(model), fleet.answers(), tolerance)


def serve_quantised(fleet: Fleet, folder: Path) -> Iterator[Line]:
    """The reference has the very values that the codes stand for."""
    tolerance = 1.5 if fleet.gpu is None else 0.5  # a CPU rounds the activations to 8 bits

    def check(subject: str, model: Path, plain: Path) -> Line:
        fleet.serve(model, dtype="float16")
        return compared(subject, load_reference(plain), fleet.answers(), tolerance)

    for index, (name, method) in enumerate(_PACKED.items()):
        plain = tiny_checkpoint("llama", folder / f"plain-{index}", **WIDE)
        yield check(name, write_packed(plain, folder / f"packed-{index}", method), plain)

    if not find_spec("gguf"):
        yield Line("GGUF", "needs the gguf package, to write a file", Verdict.SKIPPED)
        return
    from tests.support.gguf_files import QUANTISED, write_gguf

    plain = tiny_checkpoint("llama", folder / "plain", **WIDE)
    yield check("GGUF", write_gguf(plain, folder / "model.gguf", QUANTISED), plain)


def serve_experts_and_latents(fleet: Fleet, folder: Path) -> Iterator[Line]:
    """In 16 bits, a near tie may send a token to another expert, so a few may be far off."""
    for subject, family, sizes, tolerance in _MIXTURES:
        model = tiny_checkpoint(family, folder / family, **sizes)
        fleet.serve(model, dtype="float16")
        reference, answers = load_reference(model), fleet.answers()
        yield compared(f"{subject}: {family}", reference, answers, tolerance, share=0.9)


def _stop_early(fleet: Fleet) -> Line:
    prompt = prompt_of(21)
    tokens = list(fleet.generate(prompt, max_new_tokens=5).token_ids)
    before = fleet.counters()
    ending = {"ignore_eos": True, "end_ids": tokens[-1:]}
    stopped = fleet.generate(prompt, max_new_tokens=900, stopping=ending)
    computed = growth("tokens_computed", before, fleet.counters())

    length = tokens.index(tokens[-1]) + 1
    ended = stopped.finish_reason == FINISH_REASON_END_ID and stopped.token_ids == tokens[:length]
    needed = len(prompt) + length - 1
    result = f"end id at token {length} of 900: stages computed {computed}, of {needed} needed"
    return checked("Early stop", result, ended and computed == [needed] * 2)
