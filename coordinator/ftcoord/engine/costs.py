"""What any run of a model's layers costs one rank: memory, reading and arithmetic."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ftcluster.drafts import KEPT_ERRORS, draft_cache
from ftcluster.spec import ModelSpec, Weight

# A figure for every run of layers, at [first layer, last layer + 1].
Table = NDArray[np.float64]

# Stages are balanced for a step of this many tokens, of which this many reach the head.
_TYPICAL_TOKENS, _TYPICAL_SAMPLES = 32, 4


class Costs:
    """All of an expert counts for memory. For time, it counts as often as it is chosen."""

    def __init__(self, spec: ModelSpec, ranks: int, context: int, draft_bytes: int) -> None:
        def size(weights: Iterable[Weight]) -> int:
            return sum(weight.bytes_on(ranks) for weight in weights)

        def read(weights: Iterable[Weight], tokens: int) -> float:
            return sum(w.bytes_on(ranks) * (1 - (1 - w.use) ** tokens) for w in weights)

        def flops(weights: Iterable[Weight]) -> float:
            matrices = (weight for weight in weights if len(weight.shape) > 1)
            return sum(2 * math.prod(w.shape_on(ranks)) * w.use for w in matrices)

        layers = [spec.layer_weights(index) for index in range(len(spec.layers))]
        first, last = spec.embedding_weights(), spec.head_weights()
        mixers = [layer.mixer for layer in spec.layers]
        self.layer_bytes = _runs(map(size, layers))
        self.flops = _runs(map(flops, layers))  # of one token
        # What each position that a token attends to adds to that, by the reach of the layers.
        self.position_flops = {
            reach: _runs(
                (mixer.context_flops(1) - mixer.context_flops(0)) / ranks
                if mixer.reach(context) == reach
                else 0
                for mixer in mixers
            )
            for reach in {mixer.reach(context) for mixer in mixers}
        }
        self.block_bytes = _runs(mixer.block_bytes(spec.dtype, ranks) for mixer in mixers)
        self.state_bytes = _runs(mixer.state_bytes(ranks) for mixer in mixers)

        # What a step of one token reads, on the other ranks and on the first. In an embedding, it
        # only looks rows up.
        self.layer_step_bytes = _runs(read(layer, 1) for layer in layers)
        self.step_bytes = self.layer_step_bytes.copy()
        self.step_bytes[:, -1] += size(last)
        self.weight_bytes = self.layer_bytes.copy()
        self.weight_bytes[:, -1] += size(last) + draft_bytes
        self.weight_bytes[0, :] += size(first)
        self.weight_bytes[0, -1] -= size(weight for weight in last if weight in first)

        self._typical_bytes = _runs(read(layer, _TYPICAL_TOKENS) for layer in layers)
        self._last_layer = read(layers[-1], _TYPICAL_TOKENS), flops(layers[-1])
        self._head = size(last), flops(last)

    def step_s(self, bytes_per_s: float, flops_per_s: float) -> Table:
        """The time of a typical step."""

        def seconds(size: float, flops: float, tokens: int) -> float:
            return size / bytes_per_s + flops * tokens / flops_per_s

        times = self._typical_bytes / bytes_per_s + self.flops * _TYPICAL_TOKENS / flops_per_s
        # Only sampled tokens go through the last layer, which pays for some of the head.
        last_layer_s = seconds(*self._last_layer, _TYPICAL_SAMPLES)
        head_s = seconds(*self._head, _TYPICAL_SAMPLES)
        counted_s = seconds(*self._last_layer, _TYPICAL_TOKENS)
        times[:, -1] += max(0, last_layer_s + head_s - counted_s)
        return times


def draft_bytes(draft: ModelSpec, max_running: int) -> int:
    """What a draft model takes on the last stage's first rank: its weights, cache and errors."""
    block_bytes = sum(layer.mixer.block_bytes(draft.dtype, 1) for layer in draft.layers)
    weights = sum(weight.bytes_on(1) for weight in draft.weights().values())
    cache = draft_cache(draft, max_running)
    errors = cache.windows * KEPT_ERRORS * (draft.vocab_size + draft.stream_size) * 4
    return weights + cache.blocks * block_bytes + errors


def of(table: Table, layers: range) -> float:
    return float(table[layers.start, layers.stop])


def _runs(by_layer: Iterable[float]) -> Table:
    before = np.cumsum([0, *by_layer], dtype=np.float64)
    return before[None, :] - before[:, None]
