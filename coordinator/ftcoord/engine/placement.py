"""How many layers each stage takes. Pure functions of sizes, speeds and memory."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ftcluster.errors import UserError
from ftcluster.shards import Role, shards_for
from ftcluster.sizes import format_bytes
from ftcluster.spec import BLOCK_TOKENS, DTYPE_BYTES, ModelSpec, blocks_for

# Stages are balanced for a step of this many tokens, of which this many reach the head.
_TYPICAL_TOKENS, _TYPICAL_SAMPLES = 32, 4
# A full step should take about this long on the slowest stage, or streams would stutter.
_STEP_S, _FEWEST_STEP_TOKENS, _MOST_STEP_TOKENS = 0.3, 32, 4096
# What a step costs a stage besides its kernels: decoding it, indexing it and sending it on.
_HANDLING_S = 0.002
# `max_context: auto` gives way to memory, but not below this.
_LEAST_CONTEXT = 256
# Measured speeds are noisy, and moving a layer costs a load.
_WORTH_MOVING = 1.25
_INT8_BYTES = 1 + 1 / 16  # with scales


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
    step_tokens: int
    overhead_tokens: float  # how many more tokens take as long as a step of none


class Placer:
    """Places one model. `shapes` are those of its canonical tensors."""

    def __init__(
        self,
        spec: ModelSpec,
        shapes: Mapping[str, Sequence[int]],
        *,
        ranks: int,
        max_context: int | None,
        kv_cache_tokens: int | None,
        max_running: int,
    ) -> None:
        _check(spec, ranks, max_context, kv_cache_tokens)
        self.spec, self.ranks = spec, ranks
        self.context = min(max_context or spec.max_positions, kv_cache_tokens or spec.max_positions)
        self.least_context = max_context or min(self.context, _LEAST_CONTEXT)
        self._most_blocks = max_running * blocks_for(self.context)
        if kv_cache_tokens:
            self._most_blocks = min(self._most_blocks, blocks_for(kv_cache_tokens))

        self._width = _INT8_BYTES if spec.quantization == "int8" else DTYPE_BYTES[spec.dtype]
        by_layer = [0.0] * spec.layers
        ends: dict[str, float] = {}
        for shard in shards_for(spec, shapes, Role(range(spec.layers), 0, ranks)):
            shape = shapes[shard.name]
            size = math.prod(shape) / shard.parts * (self._width if len(shape) == 2 else 4)
            if shard.name.startswith("layers."):
                by_layer[int(shard.name.split(".")[1])] += size
            else:
                ends[shard.name] = size
        self._layer_bytes = max(by_layer)
        self._head_bytes = ends.get("head.weight", ends["embedding.weight"])

        def end_bytes(first: bool, last: bool) -> float:
            role = Role(range(int(not first), spec.layers - int(not last)), 0, ranks)
            return sum(ends[shard.name] for shard in shards_for(spec, ends, role))

        self._end_bytes = {at: end_bytes(*at) for at in itertools.product([False, True], repeat=2)}

    def place(self, stages: Sequence[Capacity], held: Sequence[int] = ()) -> Placement:
        """Minimise the slowest stage's time, with as much of the context as memory allows.

        `held` are layer counts that the stages have loaded, which stand if they are nearly as good.
        """
        blocks = blocks_for(self.context)
        if self._lacking(stages, counts := self._balance(stages, blocks), blocks):
            choices = range(blocks_for(self.least_context), blocks)
            fitting = bisect.bisect(
                choices, False, key=lambda b: self._lacking(stages, self._balance(stages, b), b) > 0
            )
            blocks = choices.start + max(0, fitting - 1)
            counts = self._balance(stages, blocks)
        if (
            held
            and not self._lacking(stages, held, blocks)
            and self._slowest(stages, held) <= _WORTH_MOVING * self._slowest(stages, counts)
        ):
            counts = list(held)
        return self.place_as(stages, counts)

    def place_as(self, stages: Sequence[Capacity], counts: Sequence[int]) -> Placement:
        if lacking := self._lacking(stages, counts, blocks_for(self.least_context)):
            offered = format_bytes(sum(stage.memory_bytes for stage in stages))
            raise DoesNotFit(
                f"the model and {self.least_context} tokens of KV cache need "
                f"{format_bytes(lacking)} more than the {offered} that the stages offer"
            )
        weights = [self._weights(at, len(stages), count) for at, count in enumerate(counts)]
        blocks = min(
            (stage.memory_bytes - weight) // self.kv_bytes(count, 1)
            for stage, weight, count in zip(stages, weights, counts, strict=True)
        )
        token_s = max(
            count * self._layer_flops / stage.flops_per_s
            for stage, count in zip(stages, counts, strict=True)
        )
        step_tokens = int(_STEP_S / token_s) // BLOCK_TOKENS * BLOCK_TOKENS
        reading_s = max(
            count * self._layer_bytes / stage.bytes_per_s
            for stage, count in zip(stages, counts, strict=True)
        )
        bounds = itertools.accumulate(counts, initial=0)
        return Placement(
            layers=tuple(itertools.starmap(range, itertools.pairwise(bounds))),
            blocks=min(blocks, self._most_blocks),
            step_tokens=min(max(step_tokens, _FEWEST_STEP_TOKENS), _MOST_STEP_TOKENS),
            overhead_tokens=(reading_s + _HANDLING_S) / token_s,
        )

    def weight_bytes(self, role: Role) -> int:
        layers, leads = role.layers, role.rank == 0
        ends = self._end_bytes[
            leads and layers.start == 0, leads and layers.stop == self.spec.layers
        ]
        return math.ceil(len(layers) * self._layer_bytes + ends)

    def step_bytes(self, role: Role) -> int:
        """The weights that a step reads whole. In an embedding it only looks rows up."""
        samples = role.rank == 0 and role.layers.stop == self.spec.layers
        return math.ceil(len(role.layers) * self._layer_bytes + samples * self._head_bytes)

    def kv_bytes(self, layers: int, blocks: int) -> int:
        return layers * blocks * self.spec.kv_block_bytes(self.ranks)

    def longest_layer_s(self, tokens: int, flops_per_s: float) -> float:
        """About how long one layer takes on `tokens` tokens at the far end of the context."""
        attention = 4 * self.context * self.spec.heads * self.spec.head_size / self.ranks
        return tokens * (self._layer_flops + attention) / flops_per_s

    @property
    def _layer_flops(self) -> float:
        return 2 * self._layer_bytes / self._width

    def _balance(self, stages: Sequence[Capacity], blocks: int) -> list[int]:
        """Layers are alike, so dealing each to the stage that it burdens least is optimal."""
        counts = [1] * len(stages)

        def burden(at: int) -> tuple[int, float]:
            more = counts[at] + 1
            return self._excess(stages, at, more, blocks), self._time(stages, at, more)

        burdens = [burden(at) for at in range(len(stages))]
        for _ in range(self.spec.layers - len(stages)):
            at = burdens.index(min(burdens))
            counts[at] += 1
            burdens[at] = burden(at)
        return counts

    def _weights(self, at: int, stages: int, layers: int) -> int:
        return math.ceil(layers * self._layer_bytes + self._end_bytes[at == 0, at == stages - 1])

    def _excess(self, stages: Sequence[Capacity], at: int, layers: int, blocks: int) -> int:
        needed = self._weights(at, len(stages), layers) + self.kv_bytes(layers, blocks)
        return max(0, needed - stages[at].memory_bytes)

    def _lacking(self, stages: Sequence[Capacity], counts: Sequence[int], blocks: int) -> int:
        return sum(self._excess(stages, at, count, blocks) for at, count in enumerate(counts))

    def _time(self, stages: Sequence[Capacity], at: int, layers: int) -> float:
        def cost(size: float, tokens: int) -> float:
            flops = 2 * size / self._width * tokens
            return size / stages[at].bytes_per_s + flops / stages[at].flops_per_s

        layer = cost(self._layer_bytes, _TYPICAL_TOKENS)
        if at < len(stages) - 1:
            return layers * layer
        # Only sampled tokens go through the last layer, which pays for some of the head.
        ending = cost(self._layer_bytes + self._head_bytes, _TYPICAL_SAMPLES)
        return (layers - 1) * layer + max(layer, ending)

    def _slowest(self, stages: Sequence[Capacity], counts: Sequence[int]) -> float:
        return max(self._time(stages, at, count) for at, count in enumerate(counts))


def _check(spec: ModelSpec, ranks: int, max_context: int | None, kv_tokens: int | None) -> None:
    common = math.gcd(spec.heads, spec.kv_heads, spec.mlp_size)
    if common % ranks:
        sizes = ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)
        raise UserError(
            f"tensor_parallel: {ranks} does not divide the model's {spec.heads} heads, "
            f"{spec.kv_heads} KV heads and MLP of {spec.mlp_size}; sizes that do: {sizes}"
        )
    bounds = {"the model's limit": spec.max_positions, "kv_cache_tokens": kv_tokens}
    for name, bound in bounds.items():
        if max_context and bound and max_context > bound:
            raise UserError(f"max_context: {max_context} exceeds {name} ({bound}); lower it")
