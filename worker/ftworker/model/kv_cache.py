"""What a stage's layers remember of each sequence: blocks of KV, or a recurrent state."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ftops.ops import Ops
from ftworker.kv.store import StageBlocks
from ftworker.model.layer import Layer


class KvCache:
    """Each layer's blocks are a tensor of their own, which outlives this object if it is `kept`.

    Layers with like states share a tensor, so that copying a state is one operation.
    """

    def __init__(
        self,
        ops: Ops,
        layers: Mapping[int, Layer],
        blocks: int,
        slots: int,
        dtype: torch.dtype,
        kept: StageBlocks | None = None,
    ) -> None:
        self.of: dict[int, Tensor] = {}  # by layer
        by_size = defaultdict(list)
        for index, layer in layers.items():
            if layer.mixer.state_size:
                by_size[layer.mixer.state_size].append(index)
            elif layer.mixer.cache_shape and kept:
                self.of[index] = kept.cache(index, blocks)
            elif layer.mixer.cache_shape:
                kinds, heads, size = layer.mixer.cache_shape
                self.of[index] = ops.new_cache(blocks, heads, size, dtype, kinds)
        self._blocks = list(self.of.values())
        self._states = [
            self._divide(ops.new_states(len(alike) * slots, size), alike)
            for size, alike in by_size.items()
        ]
        for index, layer in layers.items():
            if (owner := layer.spec.mixer.cache_of) is not None:
                self.of[index] = self.of[owner]

    def copy_block(self, source: int, target: int) -> None:
        for tensor in self._blocks:
            tensor[target] = tensor[source]

    def copy_state(self, source: int, target: int) -> None:
        for tensor in self._states:
            tensor[:, target] = tensor[:, source]

    def _divide(self, tensor: Tensor, layers: list[int]) -> Tensor:
        by_layer = torch.unflatten(tensor, 0, (len(layers), len(tensor) // len(layers)))
        self.of.update(zip(layers, by_layer, strict=True))
        return by_layer
