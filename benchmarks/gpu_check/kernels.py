"""Each kernel's speed, as a share of what the card's measured limits allow for its work.

The shapes are those of Llama-3-8B, and for what it lacks, of Qwen3-30B-A3B, DeepSeek-V3 and
Qwen3.5. On a CPU, the sizes are divided by 16.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu_check.device import Limits, best_seconds, measure_limits, open_ops
from benchmarks.gpu_check.fleet import Fleet
from benchmarks.gpu_check.table import Line, checked
from ftcluster.formats import ROUNDED
from ftops.cuda_timing import GpuStopwatch
from ftops.matrix import Dense, Rows, Source
from ftops.ops import DeltaRule, Mixture, Norm, Ops, Rotation, Routing, Scoring
from ftops.samples import FORMATS, random_quantised
from ftops.scenarios import Inputs, Sequences

_HEADS, _KV_HEADS, _HEAD_SIZE = 32, 8, 128
_AGREEMENT = 0.02  # of two variants' results: their distance, as a share of one's length
_BITS = {"bfloat16": 16, "int8": 8, "int4": 4.625}


class Work(NamedTuple):
    name: str
    run: Callable[[], Tensor]
    bytes: float  # that must be read or written, at least
    flops: float = 0


class Workloads:
    def __init__(self, given: Inputs, divisor: int) -> None:
        self.given, self.ops, self.divisor = given, given.ops, divisor
        self.hidden, self.prompt, self.context = (size // divisor for size in (4096, 4096, 32_000))

    def __iter__(self) -> Iterator[Work]:
        for format in (*_BITS, "Q4_K", "Q6_K", "awq", "fp8"):
            yield from self.linear(format)
        for format in ("bfloat16", "Q4_K"):
            yield from self.experts(format)
        yield from self.attention()
        yield from self.recurrence()
        yield from self.rows()
        yield from self.sampling()

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.ops.device, dtype=self.given.working)

    def matrix(self, format: str, outputs: int, inputs: int) -> tuple[Source, float]:
        """With the bytes that it takes."""
        shape = outputs, inputs
        if format in FORMATS:
            return random_quantised(format, *shape), FORMATS[format].held_bytes(shape, shape)
        weight, size = self.noise(*shape).cpu() / inputs**0.5, outputs * inputs * _BITS[format] / 8
        if format == "int4":
            return self.ops.round_to(ROUNDED["int4"], weight), size
        return Dense(weight, getattr(torch, format)), size

    def linear(self, format: str) -> Iterator[Work]:
        outputs, inputs = 14336 // self.divisor, self.hidden
        source, size = self.matrix(format, outputs, inputs)
        matrix = self.ops.pack([Rows(source)], self.given.dtype)
        for tokens in (1, 8, 32, self.prompt):
            run = partial(self.ops.linear, self.noise(tokens, inputs), matrix, self.given.working)
            yield Work(
                f"Linear, {format}, batch {tokens}", run, size, 2 * tokens * outputs * inputs
            )

    def experts(self, format: str) -> Iterator[Work]:
        count, active = 128 // self.divisor, 8
        hidden, inner = (2048, 768) if self.divisor == 1 else (256, 256)
        up, up_bytes = self.matrix(format, 2 * inner, hidden)
        down, down_bytes = self.matrix(format, hidden, inner)
        mixture = Mixture(
            Routing(active, False, True, 1, 1, None, torch.ones(count, device=self.ops.device)),
            self.ops.pack_stack([[Rows(up)]] * count, self.given.dtype, gated=True),
            self.ops.pack_stack([[Rows(down)]] * count, self.given.dtype),
            "silu",
        )
        for tokens in (1, 32, self.prompt // 4):
            logits = self.given.host(tokens, count)
            used = len(logits.topk(active).indices.unique())
            x = self.noise(tokens, hidden)
            run = partial(self.ops.experts, x, logits.to(x.device), mixture)
            size, flops = used * (up_bytes + down_bytes), 6 * tokens * active * hidden * inner
            yield Work(f"Experts, {format}, batch {tokens}", run, size, flops)

    def attention(self) -> Iterator[Work]:
        short, long = 1024 // self.divisor, self.context
        steps = {
            f"1 row of {short} keys": [(short - 1, 1)],
            f"32 rows of {short} keys": [(short - 1, 1)] * 32,
            f"1 row of {long} keys": [(long - 1, 1)],
            f"1 row of {long} keys and 63 short": [(long - 1, 1), *[(31, 1)] * 63],
            f"a prompt of {self.prompt}": [(0, self.prompt)],
        }
        for name, rows in steps.items():
            yield self.attend(f"Attention, {name}", rows, _KV_HEADS, _HEAD_SIZE)
        for name in list(steps)[1::3]:
            yield self.attend(f"Latent attention, {name}", steps[name], 1, 576, latent=512)

    def attend(
        self, name: str, rows: list[tuple[int, int]], kv_heads: int, size: int, latent: int = 0
    ) -> Work:
        lengths = [past + count for past, count in rows]
        sequences = Sequences(self.given, lengths, kv_heads, size, kinds=1 if latent else 2)
        cache, paging = sequences.cache.normal_(), sequences.paging(rows)
        query = self.noise(len(paging.positions), _HEADS, size)
        run = partial(self.ops.attend, query, cache, paging, Scoring(size**-0.5), latent)
        pairs = sum(count * past + count * (count + 1) / 2 for past, count in rows)
        flops = 2 * pairs * _HEADS * (size + (latent or size))
        return Work(name, run, cache[1:].nbytes, flops)

    def recurrence(self) -> Iterator[Work]:
        key_heads, heads, size, width = 16, 32, _HEAD_SIZE // self.divisor, 4
        channels, floats = (2 * key_heads + heads) * size, self.given.floats
        rates = -floats(heads).exp()
        rule = DeltaRule(floats(width, channels), rates, floats(heads), key_heads, size, 2, 0)
        for rows, tokens in ((32, 1), (1, self.prompt // 4)):
            states = self.ops.new_states(rows + 1, (width - 1) * channels + heads * size**2).zero_()
            paging = Sequences(self.given, [1 + tokens] * rows, 1, 2).paging([(1, tokens)] * rows)
            qkv, gates = floats(rows * tokens, channels), floats(rows * tokens, 2 * heads)
            run = partial(self.ops.delta_rule, qkv, gates, states, paging, rule)
            yield Work(
                f"Recurrence, batch {rows} x {tokens}", run, 2 * states[1:].nbytes + qkv.nbytes
            )

    def rows(self) -> Iterator[Work]:
        given, ops, tokens = self.given, self.ops, self.prompt
        x, working = given.floats(tokens, self.hidden), given.working
        both = x.nbytes + x.numel() * working.itemsize
        table, ids = given.pack(x.cpu()), given.indices(torch.randperm(tokens))
        yield Work(f"Embedding, {tokens} tokens", partial(ops.embed, table, ids), 1.5 * x.nbytes)
        norm = Norm(given.floats(self.hidden), None, 1e-5, rms=True)
        yield Work(f"Norm, {tokens} tokens", partial(ops.norm, x, norm, working), both)

        sequences = Sequences(given, [tokens], _KV_HEADS, _HEAD_SIZE)
        slots = sequences.paging([(0, tokens)]).slots
        qkv = self.noise(tokens, (_HEADS + 2 * _KV_HEADS) * _HEAD_SIZE)
        rotation = Rotation(given.floats(tokens, 2, _HEAD_SIZE // 2), _HEAD_SIZE // 2)
        run = partial(ops.rotate_and_store, qkv, sequences.cache, slots, rotation)
        yield Work(f"Rotary, {tokens} tokens", run, 2 * qkv.nbytes)

        absorbed = Dense(given.host(512, _HEAD_SIZE), given.dtype)
        stack = ops.pack_stack([[Rows(absorbed)]] * _HEADS, given.dtype)
        run = partial(ops.linear_by_head, self.noise(32, _HEADS * _HEAD_SIZE), stack)
        weights = _HEADS * absorbed.values.numel()
        yield Work("Linear by head, 32 tokens", run, 2 * weights, 2 * 32 * weights)

    def sampling(self) -> Iterator[Work]:
        ops, scores = self.ops, self.given.scores(32, 128_256 // self.divisor, "plain")
        for name, settings in (("greedy", (0.0, 0, 1.0, 0.0)), ("top-p", (0.8, 0, 0.9, 0.0))):
            run = partial(ops.sample, scores, self.given.draws([settings] * len(scores)))
            yield Work(f"Sampling, {name}, 32 rows", run, scores.nbytes)
        yield Work("Log-sum-exp, 32 rows", partial(ops.log_sum_exp, scores), scores.nbytes)
        yield Work("Top 20, 32 rows", partial(ops.top_k, scores, 20), scores.nbytes)


def time_kernels(fleet: Fleet, folder: Path) -> Iterator[Line]:
    ops = open_ops(fleet.gpu)
    limits = measure_limits(ops.device)
    yield from limits.lines()
    stopwatch = best_seconds if fleet.gpu is None else GpuStopwatch(ops.device).seconds
    for work in Workloads(Inputs(ops, torch.bfloat16), divisor=16 if fleet.gpu is None else 1):
        yield time_variants(ops, work, limits, stopwatch)


def time_variants(
    ops: Ops, work: Work, limits: Limits, stopwatch: Callable[[Callable[[], Tensor]], float]
) -> Line:
    """Each variant must also agree with the plain one, since the op cases are far smaller."""
    with ops.tuner.forcing(None):
        expected = work.run().float()
        times = {"plain": stopwatch(work.run)}
    wrong = []
    for variant in ops.tuner.variants_of(work.run):
        with ops.tuner.forcing(variant):
            try:
                distance = float(work.run().float().dist(expected) / expected.norm())
            except RuntimeError as error:
                wrong.append(f"{variant} cannot run: {error}")
                continue
            times[str(variant)] = stopwatch(work.run)
        if not distance <= _AGREEMENT:
            wrong.append(f"{variant} is {distance:.0%} off the plain kernel's result")

    least_s, limit = max(
        (work.bytes / limits.bytes_per_s, "the copy"),
        (work.flops / limits.flops_per_s, "the matmul"),
    )
    (best, best_s), *others = sorted(times.items(), key=lambda item: item[1])
    result = f"{best_s * 1e6:,.1f} µs, {least_s / best_s:.0%} of {limit}"
    if not (others or wrong):
        return Line(work.name, result)
    shares = ", ".join(f"{name} {least_s / each_s:.0%}" for name, each_s in others)
    return checked(work.name, "; ".join([*wrong, f"{result} with {best}", shares]), not wrong)
