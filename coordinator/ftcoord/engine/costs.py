"""What any run of a model's layers costs one rank: memory, reading and arithmetic."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ftcluster.spec import ModelSpec, Weight

# A figure for every run of layers, at [first layer, last layer + 1].
Table = NDArray[np.float64]

# Stages are balanced for a step of this many tokens, of which this many reach the head.
_TYPICAL_TOKENS, _TYPICAL_SAMPLES = 32, 4


class Costs:
    def __init__(self, spec: ModelSpec, ranks: int) -> None:
        def size(weights: Iterable[Weight]) -> int:
            return sum(weight.bytes_on(ranks) for weight in weights)

        def flops(weights: Iterable[Weight]) -> int:
            return sum(2 * math.prod(w.shape_on(ranks)) for w in weights if len(w.shape) > 1)

        layers = [spec.layer_weights(index) for index in range(len(spec.layers))]
        first, last = spec.embedding_weights(), spec.head_weights()
        self.layer_bytes = _runs(map(size, layers))
        self.flops = _runs(map(flops, layers))  # of one token
        self.block_bytes = _runs(
            layer.mixer.block_bytes(spec.dtype, ranks) for layer in spec.layers
        )

        self.step_bytes = self.layer_bytes.copy()  # in an embedding, a step only looks rows up
        self.step_bytes[:, -1] += size(last)
        self.weight_bytes = self.step_bytes.copy()
        self.weight_bytes[0, :] += size(first)
        self.weight_bytes[0, -1] -= size(weight for weight in last if weight in first)

        self._last_layer = size(layers[-1]), flops(layers[-1])
        self._head = size(last), flops(last)

    def step_s(self, bytes_per_s: float, flops_per_s: float) -> Table:
        """The time of a typical step."""

        def seconds(size: int, flops: int, tokens: int) -> float:
            return size / bytes_per_s + flops * tokens / flops_per_s

        times = self.layer_bytes / bytes_per_s + self.flops * _TYPICAL_TOKENS / flops_per_s
        # Only sampled tokens go through the last layer, which pays for some of the head.
        ending = seconds(*self._last_layer, _TYPICAL_SAMPLES) + seconds(
            *self._head, _TYPICAL_SAMPLES
        )
        times[:, -1] += max(0, ending - seconds(*self._last_layer, _TYPICAL_TOKENS))
        return times


def of(table: Table, layers: range) -> float:
    return float(table[layers.start, layers.stop])


def _runs(by_layer: Iterable[int]) -> Table:
    before = np.cumsum([0, *by_layer], dtype=np.float64)
    return before[None, :] - before[:, None]
