"""The table of cases on which every back end must agree with the reference.

A case is a function that makes seeded inputs and calls the ops through their public face. It
runs once on the back end and once on the reference, and the two results are compared.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from ftcluster.formats import ROUNDED
from ftcluster.formats.gguf import BLOCK_TYPES
from ftcluster.spec import Activation
from ftops import scenarios
from ftops.ops import Ops
from ftops.reference import ReferenceOps
from ftops.samples import FORMATS
from ftops.scenarios import Inputs

_F32, _BF16, _F16 = _DTYPES = torch.float32, torch.bfloat16, torch.float16

# The error allowed in a value, as a share of that value plus the whole result's RMS.
_TOLERANCES = {_F32: 5e-5, _BF16: 2.5e-2, _F16: 3e-3}
_INT8_TOLERANCE = 6e-2


@dataclass(frozen=True)
class Case:
    scenario: Callable[..., Tensor]
    dtype: torch.dtype  # the model's
    settings: dict[str, Any]
    small: bool  # quick enough for a worker's start

    @property
    def op(self) -> str:
        return self.scenario.__name__

    @property
    def name(self) -> str:
        settings = (f"{key}={value}".replace(" ", "") for key, value in self.settings.items())
        return "-".join([self.op, str(self.dtype).removeprefix("torch."), *settings])

    @property
    def tolerance(self) -> float:
        if self.op == "experts" and self.settings.get("formats"):
            return 2 * _INT8_TOLERANCE  # a CPU rounds the inputs of both products
        if self.settings.get("int8"):
            return _INT8_TOLERANCE
        return _TOLERANCES[self.dtype] * (2 if self.op == "experts" else 1)

    def run(self, ops: Ops) -> Tensor:
        return self.scenario(Inputs(ops, self.dtype), **self.settings).cpu()

    def verify(self, ops: Ops) -> None:
        """Raise AssertionError unless `ops` gives the reference's result."""
        actual, expected = self.run(ops), self.run(ReferenceOps())
        assert actual.shape == expected.shape, f"shape {actual.shape}, not {expected.shape}"
        if expected.is_floating_point():
            tolerance = self.tolerance
            allowed = tolerance * (expected.abs() + expected.square().mean().sqrt())
            wrong = ~((actual.float() - expected).abs() <= allowed)
        else:
            wrong = actual != expected
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise AssertionError(
                f"{int(wrong.sum())} of {wrong.numel()} values differ, the first at {at}: "
                f"{actual[at].item():.7g}, not {expected[at].item():.7g}"
            )


CASES: list[Case] = []


def _add(
    scenario: Callable[..., Tensor], dtype: torch.dtype = _F32, small: bool = False, **settings: Any
) -> None:
    CASES.append(Case(scenario, dtype, settings, small))


shape: dict[str, Any]
size: dict[str, Any]
limit: dict[str, Any]

for dtype in _DTYPES:
    for int8 in (False, True):
        _add(scenarios.embed, dtype, True, tokens=5, rows=131, inputs=72, int8=int8)
        _add(scenarios.embed, dtype, tokens=40, rows=67, inputs=201, int8=int8)
        _add(scenarios.embed, dtype, tokens=0, rows=8, inputs=8, int8=int8)

        for small, tokens, outputs, inputs in (
            (True, 1, 72, 136),
            (False, 0, 16, 16),
            (False, 1, 1, 8),
            (False, 2, 67, 33),
            (False, 5, 130, 201),
            (False, 8, 64, 64),
            (False, 16, 192, 960),
            (False, 37, 97, 130),
            (False, 131, 200, 2568),
            (False, 300, 330, 72),
        ):
            shape = {"tokens": tokens, "outputs": outputs, "inputs": inputs, "int8": int8}
            _add(scenarios.linear, dtype, small, **shape)
            if inputs % 2:
                _add(scenarios.linear, dtype, **shape, bias=True, activation="silu", gated=True)
        shape = {"outputs": 88, "inputs": 96, "int8": int8}
        _add(scenarios.linear, dtype, True, tokens=19, **shape, activation="silu", gated=True)
        _add(scenarios.linear, dtype, True, tokens=3, **shape, bias=True, residual_scale=1.5)
        _add(scenarios.linear, dtype, tokens=21, **shape, residual_scale=1.0, float_input=True)
    shape = {"tokens": 131, "outputs": 70, "int8": True}
    _add(scenarios.linear, dtype, dtype != _F32, **shape, inputs=272, bias=True, residual_scale=0.5)
    _add(scenarios.linear, dtype, **shape, inputs=528, activation="sigmoid", gated=True)

    for activation in get_args(Activation):
        shape = {"outputs": 72, "inputs": 40, "bias": True, "activation": activation}
        _add(scenarios.linear, dtype, dtype == _F32, tokens=7, **shape, spread=8.0)
        _add(scenarios.linear, dtype, tokens=1, **shape, gated=True)
    for tokens in (3, 70):
        shape = {"tokens": tokens, "outputs": 37, "inputs": 40, "spread": 4.0}
        _add(scenarios.linear, dtype, **shape, activation="sigmoid", times=True)
        _add(scenarios.linear, dtype, **shape, activation="clamped_silu", times=True)

    _add(scenarios.experts, dtype, True, tokens=3)
    _add(scenarios.experts, dtype, dtype == _BF16, tokens=12, count=3)
    _add(scenarios.experts, dtype, tokens=0)
    _add(scenarios.experts, dtype, tokens=1, count=40, active=7, renormalise=False)
    _add(scenarios.experts, dtype, tokens=9, activation="clamped_silu", bias=True)
    _add(scenarios.experts, dtype, tokens=11, count=12, active=3, groups=(4, 2), sigmoid=True)
    _add(scenarios.experts, dtype, dtype == _BF16, tokens=120, count=4, skew=3.0, hidden=20, size=9)
    _add(scenarios.experts, dtype, tokens=70, count=3, hidden=200, size=136, bias=True)
    _add(scenarios.experts, dtype, tokens=70, count=3, formats="int8", hidden=150, size=70)
    _add(scenarios.experts, dtype, tokens=5, formats="int8", hidden=70)
    for tokens in (0, 1, 23):
        _add(
            scenarios.linear_by_head,
            dtype,
            tokens == 1,
            tokens=tokens,
            heads=3,
            outputs=21,
            inputs=12,
        )
        _add(scenarios.concatenate, dtype, tokens=tokens, parts=3)
        _add(scenarios.scale_rows, dtype, tokens=tokens, each=tokens > 1)

    for rms in (False, True):
        _add(scenarios.norm, dtype, True, tokens=3, hidden=200, rms=rms, bias=not rms)
        _add(scenarios.norm, dtype, tokens=70, hidden=960, rms=rms, bias=rms, residual=True)
        _add(scenarios.norm, dtype, tokens=1, hidden=4099, rms=rms, offset=30.0)
        _add(scenarios.norm, dtype, tokens=2, hidden=7, rms=rms)
        _add(scenarios.norm, dtype, tokens=3, hidden=10, runs=3, rms=rms, residual=True)
    _add(scenarios.norm, dtype, tokens=0, hidden=16, rms=True)

    _add(scenarios.rotate_and_store, dtype, True, head_size=32, pairs=16, stride=16)
    _add(scenarios.rotate_and_store, dtype, True, head_size=64, pairs=16, stride=1, norms=True)
    _add(scenarios.rotate_and_store, dtype, head_size=80, pairs=10, stride=10)
    _add(scenarios.rotate_and_store, dtype, head_size=128, pairs=64, stride=32, norms=True)
    _add(scenarios.rotate_and_store, dtype, head_size=256, pairs=128, stride=128)
    _add(scenarios.rotate_and_store, dtype, head_size=8, pairs=0, stride=0)
    _add(scenarios.rotate_and_store, dtype, head_size=16, pairs=8, stride=8, tokens=0)

    # A row is (tokens already in the cache, tokens in this step).
    mixed = [(0, 19), (33, 1), (14, 4)]
    _add(scenarios.attend, dtype, True, rows=mixed, heads=4, kv_heads=2, head_size=64)
    _add(scenarios.attend, dtype, True, rows=[(20, 1), (40, 1)], head_size=128, window=9)
    _add(scenarios.attend, dtype, True, rows=[(300, 1), (5, 13)])  # more than one tile of keys
    prompts = [(520, 1), (0, 129), (17, 128), (3, 2)]  # long enough for a library's own attention
    _add(scenarios.attend, dtype, dtype != _F32, rows=prompts, heads=2, head_size=16)
    _add(scenarios.attend, dtype, rows=[(30, 130), (0, 0), (0, 128)], heads=4, kv_heads=2)
    for limit in ({"window": 140}, {"span": 9}, {"sinks": True}, {"alibi": True}, {"growth": 0.3}):
        _add(scenarios.attend, dtype, rows=[(0, 128), (20, 128)], heads=1, head_size=8, **limit)
    _add(scenarios.attend, dtype, rows=[(0, 128)], heads=1, head_size=16, latent=8)
    for head_size in (8, 16, 20, 32, 80, 96, 128, 256):
        _add(scenarios.attend, dtype, rows=mixed, head_size=head_size)
    for heads, kv_heads in ((3, 3), (15, 5), (7, 1), (32, 2)):
        _add(scenarios.attend, dtype, rows=[(70, 1), (5, 13)], heads=heads, kv_heads=kv_heads)
    for window in (1, 16, 50, 300):
        _add(scenarios.attend, dtype, rows=[(0, 70), (601, 1), (250, 21)], window=window)
    _add(scenarios.attend, dtype, dtype == _F32, rows=mixed, heads=4, alibi=True)
    _add(scenarios.attend, dtype, rows=[(530, 3)], heads=4, kv_heads=4, alibi=True, window=200)
    _add(scenarios.attend, dtype, dtype == _F32, rows=[(0, 23), (21, 1)], span=18)
    _add(scenarios.attend, dtype, rows=[(0, 290)], span=270)
    _add(scenarios.attend, dtype, rows=[(0, 1), (15, 1), (16, 1), (63, 2), (255, 1), (256, 1)])
    _add(scenarios.attend, dtype, rows=[(2100, 1), (1000, 40)])
    _add(scenarios.attend, dtype, rows=[(600, 2)], sharpness=32.0)
    _add(scenarios.attend, dtype, rows=[(3, 2), (9, 0), (0, 1)])
    _add(scenarios.attend, dtype, rows=[])
    _add(scenarios.attend, dtype, dtype == _BF16, rows=mixed, heads=4, sinks=True, growth=0.3)
    _add(scenarios.attend, dtype, rows=[(0, 70), (601, 1)], heads=3, sinks=True, window=20)
    _add(scenarios.attend, dtype, rows=[(400, 2)], sinks=True)  # in one of several splits
    _add(scenarios.attend, dtype, dtype == _BF16, rows=[(70, 1), (5, 3)], head_size=328)
    _add(scenarios.attend, dtype, rows=[(70, 1), (5, 13)], kv_heads=2, head_size=328)
    _add(scenarios.attend, dtype, dtype == _BF16, rows=[(150, 1)], head_size=576, latent=512)
    _add(scenarios.attend, dtype, dtype == _BF16, rows=[(70, 1), (0, 19)], head_size=256)
    _add(scenarios.attend, dtype, rows=[(170, 3), (0, 21)], heads=5, head_size=288, latent=256)
    _add(scenarios.attend, dtype, rows=[(90, 2)], heads=3, head_size=392, latent=136)
    _add(scenarios.attend, dtype, rows=[(20, 2)], heads=1, head_size=640)
    for limit in ({"window": 50}, {"span": 30}, {"sinks": True, "growth": 0.3}, {"alibi": True}):
        _add(scenarios.attend, dtype, rows=[(0, 37), (270, 1)], heads=2, head_size=136, **limit)
    _add(scenarios.attend, dtype, rows=[(300, 1), (0, 19)], heads=5, head_size=48, latent=40)
    _add(scenarios.attend, dtype, rows=mixed, heads=3, head_size=26, latent=20)

_add(scenarios.delta_rule, small=True, steps=[(2, 1), (1, 3)])
_add(scenarios.delta_rule, steps=[(9, 0, 1), (1, 2, 0), (0, 1, 5)], heads=3, tiled=True, width=2)
_add(scenarios.delta_rule, steps=[(3,), (1,)], key_heads=1, heads=1, key_size=200, value_size=131)
_add(scenarios.delta_rule, steps=[(4,), (0,)], width=1)
_add(scenarios.delta_rule, steps=[(2, 1), (150, 33), (1, 1)], value_size=40)  # several runs
_add(scenarios.experts, tokens=2, count=1024, active=9, hidden=8, size=8, groups=(8, 3))

_KINDS_OF_CODE = "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "MXFP4", "fp8"
for name in (*FORMATS, *ROUNDED):
    # A row of GGUF is whole blocks. The others may end anywhere.
    block = BLOCK_TYPES[name].scheme.block if name in BLOCK_TYPES else 1
    short, long = (size + -size % block for size in (77, 1301))
    if "ordered" not in name:
        _add(scenarios.embed_quantised, small=True, format=name, tokens=3, rows=21, inputs=short)
        _add(scenarios.embed_quantised, format=name, tokens=9, rows=131, inputs=long)
    for dtype in _DTYPES:
        quick = dtype == _BF16
        for small, tokens, outputs, inputs in (
            (quick, 1, 40, short),
            (quick, 9, 17, short),
            (False, 2, 67, long),
            (quick and name in _KINDS_OF_CODE, 70, 35, short),
        ):
            _add(
                scenarios.linear_quantised,
                dtype,
                small,
                formats=name,
                tokens=tokens,
                outputs=outputs,
                inputs=inputs,
            )
    # A bounded gate, so that no outlier coarsens the rounding of the second product's inputs.
    size = {"formats": name, "count": 3, "hidden": short, "size": short, "activation": "tanh"}
    _add(scenarios.experts, _BF16, name == "Q4_K", **size, tokens=2)
    _add(scenarios.experts, _F16, **size, tokens=10)
    _add(scenarios.experts, _BF16, **size, tokens=40)
    size = {"formats": name, "outputs": 19, "inputs": 512}
    _add(scenarios.linear_quantised, _F16, **size, tokens=0)
    _add(scenarios.linear_quantised, _F16, **size, tokens=35, residual=True)
    _add(scenarios.linear_quantised, _F32, **size, tokens=8, extreme=True)
    size["formats"] = f"{name}+{name}"
    _add(scenarios.linear_quantised, _BF16, **size, tokens=3, gated=True)
for name in ("Q4_K", "Q6_K", "gptq-16"):  # several blocks, whose warps each reuse their stages
    for tokens in (3, 20, 70):
        size = {"formats": f"{name}+{name}", "tokens": tokens, "outputs": 75, "inputs": 6400}
        _add(scenarios.linear_quantised, _BF16, **size, gated=True)
for dtype in _DTYPES:
    for tokens in (1, 20):
        size = {"tokens": tokens, "outputs": 21, "inputs": 256}
        quick = (dtype, tokens) == (_BF16, 1)
        _add(scenarios.linear_quantised, dtype, quick, formats="Q4_K+Q4_K+Q6_K", **size)
        _add(scenarios.linear_quantised, dtype, formats="Q8_0+float32+fp8", **size, residual=True)
        _add(scenarios.linear_quantised, dtype, quick, formats="Q3_K+Q5_0", **size, gated=True)
        _add(scenarios.linear_quantised, dtype, formats="float32+Q5_0", **size, gated=True)
    size = {"count": 3, "hidden": 64, "size": 32, "activation": "clamped_silu", "bias": True}
    _add(scenarios.experts, dtype, formats="Q4_0+Q8_0+MXFP4", **size, tokens=3)

_add(scenarios.angles, small=True, tokens=9, streams=1, pairs=20, scale=1.0)
_add(scenarios.angles, tokens=70, streams=2, pairs=32, scale=1.2)
_add(scenarios.angles, tokens=0, streams=1, pairs=4, scale=1.0)

for small, rows, vocabulary in ((True, 6, 1003), (False, 4, 50257), (False, 3, 5), (False, 0, 9)):
    for scores in ("plain", "ties", "masked"):
        size = {"rows": rows, "vocabulary": vocabulary, "scores": scores}
        quick = small and scores != "plain"
        _add(scenarios.log_sum_exp, small=quick, **size)
        _add(scenarios.top_k, small=quick, **size, k=5)
        _add(scenarios.sample, small=quick, **size, temperature=0.0)
        _add(scenarios.sample, small=quick, **size, temperature=0.8, top_k=40, top_p=0.9)
        _add(scenarios.sample, **size, temperature=1.0)
        _add(scenarios.sample, **size, temperature=1.5, top_p=0.6)
        _add(scenarios.sample, **size, temperature=2.0, min_p=0.05)
        _add(scenarios.sample, **size, temperature=5.0, top_k=3)
    _add(scenarios.logprobs, small=small, rows=rows, vocabulary=vocabulary)
    _add(scenarios.logprobs, rows=rows, vocabulary=vocabulary, k=3)
    _add(scenarios.recall, small=small, rows=rows, vocabulary=vocabulary, count=19, width=70)
_add(scenarios.recall, rows=1, vocabulary=40, count=1, width=3)
_add(scenarios.top_k, rows=2, vocabulary=300, scores="masked", k=300)
_add(scenarios.top_k, rows=2, vocabulary=5000, scores="ties", k=1)
_add(scenarios.top_k, rows=2, vocabulary=5000, scores="ties", k=128)
for limit in ({"top_k": 1}, {"top_k": 10**6}, {"top_p": 1e-6}, {"min_p": 1.0}, {"top_k": 900}):
    _add(scenarios.sample, rows=24, vocabulary=1003, scores="ties", temperature=3.0, **limit)
_add(scenarios.sample, rows=8, vocabulary=1003, scores="plain", temperature=1e-30, top_p=0.5)
_add(scenarios.sample, rows=8, vocabulary=1003, scores="plain", temperature=1e6, top_p=0.5)
_add(scenarios.sample_mixed, small=True, rows=12, vocabulary=97)
_add(scenarios.sample_mixed, rows=200, vocabulary=301)
_add(scenarios.log_sum_exp_broken, small=True, vocabulary=203)
_add(scenarios.sample_broken, small=True, vocabulary=203)
