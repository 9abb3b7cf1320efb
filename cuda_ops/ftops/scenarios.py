"""How the cases in `ftops.cases` call each op. Nothing here knows a back end's layouts."""

import itertools
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from ftcluster.formats import ROUNDED
from ftcluster.spec import BLOCK_TOKENS, Activation, blocks_for
from ftops.matrix import Dense, Matrix, Rows, Source
from ftops.ops import (
    DeltaRule,
    Draws,
    Examples,
    HeadNorms,
    Mixture,
    Norm,
    Ops,
    Paging,
    Rotation,
    Routing,
    Scoring,
    chunks_of,
)
from ftops.reference import ReferenceOps
from ftops.samples import FORMATS, random_quantised

Scores = Literal["plain", "ties", "masked"]


class Inputs:
    """Makes the same values for every back end, on its device and in its working dtype."""

    def __init__(self, ops: Ops, dtype: torch.dtype) -> None:
        self.ops, self.dtype, self.working = ops, dtype, ops.working_dtype(dtype)
        self.generator = torch.Generator().manual_seed(0)

    def host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def integers(self, end: int, *shape: int) -> Tensor:
        return self.indices(torch.randint(end, shape, generator=self.generator))

    def indices(self, values: Tensor | Sequence[int]) -> Tensor:
        return torch.as_tensor(values).to(self.ops.device, torch.int32)

    def floats(self, *shape: int) -> Tensor:
        return self.host(*shape).to(self.ops.device)

    def activations(self, *shape: int) -> Tensor:
        return self.host(*shape).to(self.dtype).to(self.ops.device, self.working)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, int8: bool = False
    ) -> Matrix:
        source = Dense(weight, torch.int8 if int8 else self.dtype)
        return self.ops.pack([Rows(source, bias)], self.dtype, gated=gated)

    def scores(self, rows: int, vocabulary: int, kind: Scores) -> Tensor:
        scores = 3 * self.host(rows, vocabulary)
        if kind == "ties":
            scores = scores.round().clamp(max=7)
        if kind == "masked":
            scores[:, :-1].masked_fill_(self.host(rows, vocabulary - 1) > -0.5, -torch.inf)
        return scores.to(self.ops.device)

    def draws(self, settings: Sequence[tuple[float, int, float, float]]) -> Draws:
        temperature, top_k, top_p, min_p = torch.tensor(settings).view(-1, 4).T.contiguous()
        keys = torch.randint(-(2**31), 2**31, (len(settings), 2), generator=self.generator)
        fields = (temperature, top_k.int(), top_p, min_p, keys.int())
        return Draws(*(field.to(self.ops.device) for field in fields))


class Sequences:
    """Sequences whose blocks lie shuffled in a cache that starts full of NaN."""

    def __init__(
        self, given: Inputs, lengths: Sequence[int], kv_heads: int, head_size: int, kinds: int = 2
    ) -> None:
        self.given = given
        counts = [blocks_for(length) for length in lengths]
        self.cache = given.ops.new_cache(sum(counts) + 1, kv_heads, head_size, given.dtype, kinds)
        self.cache.fill_(torch.nan)
        blocks = torch.randperm(sum(counts), generator=given.generator) + 1
        self.tables = torch.zeros(len(counts), max(counts, default=1), dtype=torch.int64)
        for table, own in zip(self.tables, blocks.split(counts), strict=True):
            table[: len(own)] = own

    def paging(self, rows: Sequence[tuple[int, int]], span: int = 0) -> Paging:
        """A step that holds, for each sequence, (first position, token count)."""
        pairs = [(row, at + i) for row, (at, count) in enumerate(rows) for i in range(count)]
        row_of, positions = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T.contiguous()
        blocks = self.tables[row_of, positions // BLOCK_TOKENS]
        return Paging(
            row_starts=self.given.indices([0, *accumulate(count for _, count in rows)]),
            block_tables=self.given.indices(self.tables),
            positions=self.given.indices(positions),
            visible=self.given.indices((positions + 1).clamp(min=span)),
            slots=self.given.indices(blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS),
            states=self.given.indices(range(len(rows), 0, -1)),
            chunks=chunks_of((at, at + count, span) for at, count in rows),
        )


def embed(given: Inputs, tokens: int, rows: int, inputs: int, int8: bool) -> Tensor:
    table = given.pack(given.host(rows, inputs), int8=int8)
    return given.ops.embed(table, given.integers(rows, tokens))


def norm(
    given: Inputs,
    tokens: int,
    hidden: int,
    rms: bool,
    bias: bool = False,
    residual: bool = False,
    offset: float = 0.5,
    runs: int = 1,
) -> Tensor:
    settings = Norm(given.floats(hidden), given.floats(hidden) if bias else None, 1e-2, rms)
    x = given.floats(tokens, runs * hidden) + offset
    if residual:
        return given.ops.norm(x, settings, torch.float32, given.floats(*x.shape))
    return given.ops.norm(x, settings, given.working)


def linear(
    given: Inputs,
    tokens: int,
    outputs: int,
    inputs: int,
    int8: bool = False,
    bias: bool = False,
    activation: Activation | None = None,
    gated: bool = False,
    residual_scale: float | None = None,
    float_input: bool = False,
    spread: float = 1.0,
    times: bool = False,
) -> Tensor:
    ops, rows = given.ops, 2 * outputs if gated else outputs
    weight = given.host(rows, inputs) * spread / inputs**0.5
    offsets = given.host(rows) if bias else None
    matrix = given.pack(weight, offsets, gated=gated, int8=int8)
    x = given.floats(tokens, inputs) if float_input else given.activations(tokens, inputs)
    if residual_scale is None:
        up = spread * given.activations(tokens, outputs) if times else None
        return ops.linear(x, matrix, given.working, activation, times=up)
    residual = given.floats(tokens, outputs)
    return ops.linear(x, matrix, torch.float32, activation, residual, residual_scale)


def source(
    given: Inputs, format: str, rows: int, inputs: int, extreme: bool = False, seed: int = 0
) -> Source:
    """`format` is a key of FORMATS or ROUNDED, int8, or a float dtype."""
    if format in FORMATS:
        return random_quantised(format, rows, inputs, extreme, seed)
    weight = given.host(rows, inputs) / inputs**0.5
    if format in ROUNDED:
        return ReferenceOps().round_to(ROUNDED[format], weight)
    return Dense(weight, getattr(torch, format))


def embed_quantised(given: Inputs, format: str, tokens: int, rows: int, inputs: int) -> Tensor:
    table = given.ops.pack([Rows(source(given, format, rows, inputs))], given.dtype)
    return given.ops.embed(table, given.integers(rows, tokens))


def linear_quantised(
    given: Inputs,
    formats: str,
    tokens: int,
    outputs: int,
    inputs: int,
    gated: bool = False,
    residual: bool = False,
    extreme: bool = False,
) -> Tensor:
    """Stacks `outputs` rows of each of the formats, which a + joins.

    x is integers times a power of two, with a 127 in every 16, so rounding it to int8 is exact.
    If `extreme`, it is ±127 throughout, which makes every sum as large as it can be.
    """
    sources = [source(given, name, outputs, inputs, extreme) for name in formats.split("+")]
    parts = [Rows(each, given.host(outputs)) for each in sources]
    matrix = given.ops.pack(parts, given.dtype, gated=gated)
    integers = (40 * given.host(tokens, inputs)).round().clamp(-127, 127)
    integers[:, ::16] = 127
    if extreme or "ordered" in formats:
        integers = 127 * (integers[:, 1:2] if extreme else integers).add(0.5).sign().expand_as(
            integers
        )
    x = (integers / 2 ** (6 + torch.arange(tokens)[:, None] % 3)).to(
        given.ops.device, given.working
    )
    if residual:
        return given.ops.linear(
            x, matrix, torch.float32, None, given.floats(tokens, matrix.outputs), 1.5
        )
    return given.ops.linear(x, matrix, given.working, "silu" if gated else None)


def angles(given: Inputs, tokens: int, streams: int, pairs: int, scale: float) -> Tensor:
    frequencies = (1e4 ** -torch.linspace(0, 1, 2 * pairs)).view(2, pairs).to(given.ops.device)
    positions, tables = given.integers(100_000, tokens, streams), given.integers(2, tokens)
    return given.ops.angles(positions, tables, frequencies, scale)


def rotate_and_store(
    given: Inputs, head_size: int, pairs: int, stride: int, norms: bool = False, tokens: int = 21
) -> Tensor:
    """Q, and beside it what attention makes of the K and V that were stored, and Q by itself."""
    ops, heads, kv_heads = given.ops, 4, 2
    sequences = Sequences(given, [tokens], kv_heads, head_size)
    paging = sequences.paging([(0, tokens)])
    turns = given.floats(tokens, pairs)
    rotation = Rotation(torch.stack([turns.cos(), turns.sin()], 1), stride) if pairs else None
    head_norms = HeadNorms(
        *(Norm(1 + given.floats(head_size) / 4, None, 0.1, True) for _ in range(3 * norms))
    )
    qkv = given.activations(tokens, (heads + 2 * kv_heads) * head_size)
    query = ops.rotate_and_store(qkv, sequences.cache, paging.slots, rotation, head_norms)
    alone = ops.rotate_and_store(qkv, sequences.cache, None, rotation, head_norms)
    attended = ops.attend(query, sequences.cache, paging, Scoring(head_size**-0.5))
    return torch.cat([query.flatten(1), attended, alone.flatten(1)], 1)


def attend(
    given: Inputs,
    rows: Sequence[tuple[int, int]],
    heads: int = 2,
    kv_heads: int = 1,
    head_size: int = 32,
    window: int = 0,
    alibi: bool = False,
    span: int = 0,
    sharpness: float = 1.0,
    sinks: bool = False,
    growth: float = 0.0,
    latent: int = 0,
) -> Tensor:
    ops, lengths, kinds = given.ops, [past + count for past, count in rows], 1 if latent else 2
    sequences = Sequences(given, lengths, kv_heads, head_size, kinds)
    slots = sequences.paging([(0, length) for length in lengths]).slots
    qkv = given.activations(len(slots), (heads + kinds * kv_heads) * head_size)
    ops.rotate_and_store(qkv, sequences.cache, slots, None)

    paging = sequences.paging(rows, span)
    query = given.activations(len(paging.positions), heads, head_size)
    scoring = Scoring(
        scale=sharpness / head_size**0.5,
        window=window,
        slopes=(0.5 ** torch.arange(2.0, 2 + 2 * heads, 2)).to(ops.device) if alibi else None,
        sinks=2 + 2 * given.floats(heads) if sinks else None,
        growth=growth,
        period=7,
    )
    return ops.attend(query, sequences.cache, paging, scoring, latent)


def delta_rule(
    given: Inputs,
    steps: Sequence[Sequence[int]],
    key_heads: int = 2,
    heads: int = 4,
    key_size: int = 12,
    value_size: int = 10,
    width: int = 4,
    tiled: bool = False,
) -> Tensor:
    """A step has so many more tokens of each sequence. The states start full of NaN."""
    ops, channels = given.ops, 2 * key_heads * key_size + heads * value_size
    sharing = (1, 1) if tiled else (heads // key_heads, 0)
    taps, rates = given.floats(width, channels), -(given.floats(heads) - 2).exp()
    rule = DeltaRule(taps, rates, given.floats(heads), key_heads, key_size, *sharing)
    states = ops.new_states(
        len(steps[0]) + 1, (width - 1) * channels + heads * key_size * value_size
    )
    states.fill_(torch.nan)
    sequences = Sequences(given, [sum(counts) for counts in zip(*steps, strict=True)], 1, 2)
    done, results = [0] * len(steps[0]), []
    for counts in steps:
        paging = sequences.paging(list(zip(done, counts, strict=True)))
        qkv, gates = given.floats(sum(counts), channels), given.floats(sum(counts), 2 * heads)
        results.append(ops.delta_rule(qkv, gates, states, paging, rule))
        done = [before + count for before, count in zip(done, counts, strict=True)]
    return torch.cat(results)


def scale_rows(given: Inputs, tokens: int, each: bool) -> Tensor:
    factors = given.floats(tokens, 1) if each else given.floats(1)
    return given.ops.scale_rows(given.activations(tokens, 37), factors)


def concatenate(given: Inputs, tokens: int, parts: int) -> Tensor:
    left, right = given.activations(tokens, 5 * parts), given.activations(tokens, 18 * parts)
    return given.ops.concatenate(left, right, parts)


def linear_by_head(given: Inputs, tokens: int, heads: int, outputs: int, inputs: int) -> Tensor:
    maps = [[Rows(Dense(each, given.dtype))] for each in given.host(heads, outputs, inputs)]
    stack = given.ops.pack_stack(maps, given.dtype)
    return given.ops.linear_by_head(given.activations(tokens, heads * inputs), stack)


def experts(
    given: Inputs,
    tokens: int,
    formats: str = "",
    count: int = 5,
    active: int = 2,
    hidden: int = 44,
    size: int = 27,
    activation: Activation = "silu",
    groups: tuple[int, int] = (1, 1),
    sigmoid: bool = False,
    renormalise: bool = True,
    bias: bool = False,
    skew: float = 0.0,
) -> Tensor:
    """`formats` has those of the gate, up and down, or one for all. `skew` favours some experts."""
    ops, seeds = given.ops, itertools.count()
    gate, up, down = (3 * (formats or str(given.dtype).removeprefix("torch.")).split("+"))[:3]

    def rows(format: str, outputs: int, inputs: int, seed: int) -> Rows:
        weight = source(given, format, outputs, inputs, seed=seed)
        return Rows(weight, 4 * given.host(outputs) if bias else None)

    ups = [[rows(f, size, hidden, next(seeds)) for f in (gate, up)] for _ in range(count)]
    downs = [[rows(down, hidden, size, next(seeds))] for _ in range(count)]
    selection_bias = given.floats(count) / 4 if sigmoid else None
    scales = 1 + given.floats(count) / 4
    mixture = Mixture(
        Routing(active, sigmoid, renormalise, *groups, selection_bias, scales),
        ops.pack_stack(ups, given.dtype, gated=True),
        ops.pack_stack(downs, given.dtype),
        activation,
    )
    logits = given.floats(tokens, count) + skew * given.floats(count)
    residual = given.floats(tokens, hidden) if bias else None
    return ops.experts(given.activations(tokens, hidden), logits, mixture, residual, 0.5)


def log_sum_exp(given: Inputs, rows: int, vocabulary: int, scores: Scores) -> Tensor:
    shift = 100  # exp overflows here, unless the highest score is taken out first
    return given.ops.log_sum_exp(given.scores(rows, vocabulary, scores) + shift) - shift


def logprobs(given: Inputs, rows: int, vocabulary: int, k: int = 0) -> Tensor:
    ids = given.integers(vocabulary, rows, k) if k else given.integers(vocabulary, rows)
    return given.ops.logprobs(given.scores(rows, vocabulary, "plain"), ids)


def recall(given: Inputs, rows: int, vocabulary: int, count: int, width: int) -> Tensor:
    keys, values = given.floats(count, width), given.floats(count, vocabulary)
    query, priors = given.floats(rows, width) / width**0.5, given.floats(rows, count)
    priors[:, 1::3] = -torch.inf
    examples = Examples(keys, values, floor=0.05, gain=3.0)
    return given.ops.recall(given.floats(rows, vocabulary), query, priors, examples)


def top_k(given: Inputs, rows: int, vocabulary: int, scores: Scores, k: int) -> Tensor:
    return given.ops.top_k(given.scores(rows, vocabulary, scores), k)


def sample(
    given: Inputs,
    rows: int,
    vocabulary: int,
    scores: Scores,
    temperature: float,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    draws = given.draws([(temperature, top_k, top_p, min_p)] * rows)
    return given.ops.sample(given.scores(rows, vocabulary, scores), draws)


def sample_mixed(given: Inputs, rows: int, vocabulary: int) -> Tensor:
    """Each row has settings of its own."""
    settings = [
        (1.5 * (i % 4), 6 * (i % 3), (1.0, 0.3, 0.55, 0.8, 0.95)[i % 5], 0.1 * (i % 7 // 4))
        for i in range(rows)
    ]
    return given.ops.sample(given.scores(rows, vocabulary, "plain"), given.draws(settings))


def log_sum_exp_broken(given: Inputs, vocabulary: int) -> Tensor:
    """Whether the results are finite, on rows in which one score is not."""
    logits = given.scores(6, vocabulary, "plain")
    for row, value in enumerate(2 * [torch.nan, torch.inf, -torch.inf]):
        logits[row, row // 3 * (vocabulary - 1)] = value
    return given.ops.log_sum_exp(logits).isfinite()


def sample_broken(given: Inputs, vocabulary: int) -> Tensor:
    """Whether the ids are valid, on rows in which some or all scores are not finite."""
    settings = [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (1.0, 5, 0.9, 0.1), (1.0, 0, 0.5, 0.0)]
    ids = []
    for value in (torch.nan, torch.inf, -torch.inf):
        for every in (1, 7):
            scores = given.scores(len(settings), vocabulary, "plain")
            scores[:, ::every] = value
            ids.append(given.ops.sample(scores, given.draws(settings)))
            ids.append(given.ops.top_k(scores, 3).flatten())
    return (torch.cat(ids) >= 0) & (torch.cat(ids) < vocabulary)
