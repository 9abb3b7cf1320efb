"""How many layers each stage takes. Pure functions of sizes, speeds and memory."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ftcluster.errors import UserError
from ftcluster.shards import Role, check_ranks
from ftcluster.sizes import format_bytes
from ftcluster.spec import BLOCK_TOKENS, ModelSpec, blocks_for
from ftcoord.engine.costs import Costs, Table, draft_bytes, of
from ftcoord.engine.pipeline import Attention

# A full step should take about this long on the slowest stage, or streams would stutter.
FULL_STEP_S = 0.3
_FEWEST_STEP_TOKENS, _MOST_STEP_TOKENS = 32, 4096
# What a step costs a stage besides its kernels: decoding it, indexing it and sending it on.
_HANDLING_S = 0.002
# `max_context: auto` gives way to memory, but not below this.
_LEAST_CONTEXT = 256
# Measured speeds are noisy, and moving a layer costs a load.
_WORTH_MOVING = 1.25


class Capacity(NamedTuple):
    """What a stage offers: that of its weakest rank."""

    memory_bytes: int
    bytes_per_s: float = 1e12
    flops_per_s: float = 2e13


class DoesNotFit(Exception):
    pass


@dataclass(frozen=True)
class Placement:
    layers: tuple[range, ...]
    blocks: int
    context: int
    slots: int  # for recurrent states, or 0 if the model has none
    step_tokens: int
    overhead_tokens: float  # how many more tokens take as long as a step of none
    attention: Attention
    step_s: float  # of a typical step on the slowest stage, which sets the throughput
    token_s: float  # of one token of a lone stream with a short context

    @property
    def slowness(self) -> float:
        """What a longer pipeline must lower: it may cost a lone stream only what a batch gains."""
        return self.step_s * self.token_s


class Placer:
    """Places one model, whose layers may differ in size."""

    def __init__(
        self,
        spec: ModelSpec,
        *,
        ranks: int,
        max_context: int | None,
        kv_cache_tokens: int | None,
        max_running: int,
        draft: ModelSpec | None = None,
    ) -> None:
        check_ranks(spec, ranks)
        _check_context(spec, max_context, kv_cache_tokens)
        self.spec, self.ranks, self.layers = spec, ranks, len(spec.layers)
        self.context = min(max_context or spec.max_positions, kv_cache_tokens or spec.max_positions)
        self.least_context = max_context or min(self.context, _LEAST_CONTEXT)
        self._most_blocks = max_running * blocks_for(self.context)
        if kv_cache_tokens:
            self._most_blocks = min(self._most_blocks, blocks_for(kv_cache_tokens))
        self._most_slots = max_running if spec.is_recurrent else 0
        self.draft_bytes = draft_bytes(draft, max_running) if draft else 0
        self._costs = Costs(spec, ranks, self.context, self.draft_bytes)
        self.cuts = spec.cuts
        self._uncut = np.setdiff1d(range(self.layers), self.cuts)
        self.largest_weight = max(weight.bytes_on(ranks) for weight in spec.weights().values())

    def place(self, stages: Sequence[Capacity], held: Sequence[int] = ()) -> Placement:
        """Minimise the slowest stage's time, with as much of the context as memory allows.

        `held` are layer counts that the stages have loaded, which stand if they are nearly as good.
        """

        def lacks_memory(blocks: int) -> bool:
            return _cheapest(self._excess(stages, blocks), np.add)[0] > 0

        blocks = blocks_for(self.context)
        if lacks_memory(blocks):
            choices = range(blocks_for(self.least_context), blocks)
            fitting = bisect.bisect(choices, False, key=lacks_memory)  # how many of them fit
            blocks = choices.start + max(0, fitting - 1)
        excess = self._excess(stages, blocks)
        times = [self._costs.step_s(stage.bytes_per_s, stage.flops_per_s) for stage in stages]
        runs = _balance(times, excess)
        if held:
            kept = _runs_of(held)
            fits = not any(map(of, excess, kept))
            if fits and max(map(of, times, kept)) <= _WORTH_MOVING * max(map(of, times, runs)):
                runs = kept
        return self.place_as(stages, [len(run) for run in runs])

    def place_as(self, stages: Sequence[Capacity], counts: Sequence[int]) -> Placement:
        runs, costs = _runs_of(counts), self._costs
        if lacking := sum(map(of, self._excess(stages, blocks_for(self.least_context)), runs)):
            offered = format_bytes(sum(stage.memory_bytes for stage in stages))
            raise DoesNotFit(
                f"the model and {self.least_context} tokens of KV cache need "
                f"{format_bytes(int(lacking))} more than the {offered} that the stages offer"
            )
        blocks, slots = self._divide(stages, runs)
        flops_s = reading_s = 0.0  # of one token, and of a step's weights
        for stage, run in zip(stages, runs, strict=True):
            flops_s = max(flops_s, of(costs.flops, run) / stage.flops_per_s)
            reading_s = max(reading_s, of(costs.layer_bytes, run) / stage.bytes_per_s)
        step_tokens = int(FULL_STEP_S / flops_s) // BLOCK_TOKENS * BLOCK_TOKENS
        step_tokens = min(max(step_tokens, _FEWEST_STEP_TOKENS), _MOST_STEP_TOKENS)
        return Placement(
            layers=tuple(runs),
            blocks=blocks,
            context=min(self.context, blocks * BLOCK_TOKENS),
            slots=slots,
            step_tokens=step_tokens,
            overhead_tokens=(reading_s + _HANDLING_S) / flops_s,
            attention=self._attention(stages, runs, max(flops_s, FULL_STEP_S / step_tokens)),
            step_s=max(map(self._step_s, stages, runs)),
            token_s=sum(map(self._token_s, stages, runs)),
        )

    def useful_stages(self, stages: Sequence[Capacity]) -> int:
        """How many of these, fastest first, make the least slow pipeline if memory is no limit."""
        whole = range(self.layers)
        steps = [self._step_s(stage, whole) - _HANDLING_S for stage in stages]
        tokens = [self._token_s(stage, whole) - _HANDLING_S for stage in stages]

        def slowness(count: int) -> float:
            """Each takes a share by its speed, and at least a layer."""
            balanced_s = 1 / sum(1 / step_s for step_s in steps[:count])
            shares = [max(balanced_s / step_s, 1 / self.layers) for step_s in steps[:count]]
            step_s = max(map(operator.mul, shares, steps)) + _HANDLING_S
            return float(step_s * (sum(map(operator.mul, shares, tokens)) + count * _HANDLING_S))

        return min(range(1, len(stages) + 1), key=slowness)

    def speed(self, stage: Capacity) -> float:
        return 1 / (self._step_s(stage, range(self.layers)) - _HANDLING_S)

    def least_bytes(self, context: int = 0) -> int:
        """What the stages together need on each rank, for the model and that context."""
        whole = range(self.layers)
        return self.weight_bytes(Role(whole)) + self.kv_bytes(whole, blocks_for(context))

    def weight_bytes(self, role: Role) -> int:
        table = self._costs.layer_bytes if role.rank else self._costs.weight_bytes
        return int(of(table, role.layers))

    def step_bytes(self, role: Role) -> int:
        """The weights that a step of one token reads."""
        table = self._costs.layer_step_bytes if role.rank else self._costs.step_bytes
        return int(of(table, role.layers))

    def kv_bytes(self, layers: range, blocks: int, slots: int = 0) -> int:
        block_bytes = int(of(self._costs.block_bytes, layers))
        state_bytes = int(of(self._costs.state_bytes, layers))
        return blocks * block_bytes + slots * state_bytes

    def longest_layer_s(self, tokens: int, flops_per_s: float) -> float:
        """About how long one layer takes on `tokens` tokens at the far end of the context."""
        products = float(self._costs.flops.diagonal(1).max())
        mixing = max(layer.mixer.context_flops(self.context) for layer in self.spec.layers)
        return tokens * (products + mixing / self.ranks) / flops_per_s

    def _step_s(self, stage: Capacity, run: range) -> float:
        return of(self._costs.step_s(stage.bytes_per_s, stage.flops_per_s), run) + _HANDLING_S

    def _token_s(self, stage: Capacity, run: range) -> float:
        """Memory sets the pace of a lone stream."""
        return self.step_bytes(Role(run)) / stage.bytes_per_s + _HANDLING_S

    def _attention(
        self, stages: Sequence[Capacity], runs: Sequence[range], unit_s: float
    ) -> Attention:
        def seconds(flops: Table) -> float:
            pairs = zip(stages, runs, strict=True)
            return max(of(flops, run) / stage.flops_per_s for stage, run in pairs)

        tables = self._costs.position_flops.items()
        return tuple((reach, seconds(flops) / unit_s) for reach, flops in tables)

    def _divide(self, stages: Sequence[Capacity], runs: Sequence[range]) -> tuple[int, int]:
        """The blocks and the slots. Those get up to half of what one whole context leaves free."""
        free = {
            run: stage.memory_bytes - self.weight_bytes(Role(run))
            for stage, run in zip(stages, runs, strict=True)
        }
        blocks, slots = self._most_blocks, self._most_slots
        for run in runs:
            if slot_bytes := self.kv_bytes(run, 0, slots=1):
                spare = free[run] - self.kv_bytes(run, blocks_for(self.context))
                slots = min(slots, max(1, spare // 2 // slot_bytes))
        for run in runs:
            if block_bytes := self.kv_bytes(run, 1):
                blocks = min(blocks, (free[run] - self.kv_bytes(run, 0, slots)) // block_bytes)
        return blocks, slots

    def _excess(self, stages: Sequence[Capacity], blocks: int) -> list[Table]:
        """For each stage, the bytes by which a run of layers would exceed its memory.

        No memory holds a run that ends where the model cannot be cut.
        """
        costs = self._costs
        needed = costs.weight_bytes + blocks * costs.block_bytes + costs.state_bytes
        needed[:, self._uncut] = np.inf
        return [np.maximum(needed - stage.memory_bytes, 0) for stage in stages]


def _balance(times: list[Table], excess: list[Table]) -> list[range]:
    """Of the runs that fit, those with the fastest slowest stage. Else the nearest to fitting."""
    fitting = [np.where(over > 0, np.inf, time) for time, over in zip(times, excess, strict=True)]
    slowest, _ = _cheapest(fitting, np.maximum)
    if slowest == math.inf:
        return _cheapest(excess, np.add)[1]
    # Many splits have that slowest stage. The most even of them leaves each stage the most slack.
    allowed = [np.where(time <= slowest * (1 + 1e-9), time**2, np.inf) for time in fitting]
    return _cheapest(allowed, np.add)[1]


def _cheapest(tables: list[Table], combine: np.ufunc) -> tuple[float, list[range]]:
    """Give each stage a run of at least one layer, so that their combined cost is least."""
    cuts = np.arange(len(tables[0]))
    is_empty = cuts[:, None] >= cuts[None, :]
    best = np.where(cuts == 0, 0, np.inf)  # for the stages so far, by the cut at which they end
    starts = []
    for table in tables:
        totals = np.where(is_empty, np.inf, combine(best[:, None], table))
        starts.append(totals.argmin(axis=0))
        best = totals.min(axis=0)
    runs, stop = [], len(cuts) - 1
    for start in reversed(starts):
        runs.append(range(start[stop], stop))
        stop = runs[-1].start
    return float(best[-1]), runs[::-1]


def _runs_of(counts: Sequence[int]) -> list[range]:
    cuts = itertools.accumulate(counts, initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]


def _check_context(spec: ModelSpec, max_context: int | None, kv_tokens: int | None) -> None:
    bounds = {"the model's limit": spec.max_positions, "kv_cache_tokens": kv_tokens}
    for name, bound in bounds.items():
        if max_context and bound and max_context > bound:
            raise UserError(f"max_context: {max_context} exceeds {name} ({bound}); lower it")
