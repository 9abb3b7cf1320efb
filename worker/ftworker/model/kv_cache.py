"""What a stage's layers remember of each sequence: blocks of KV, or a recurrent state."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ftops.ops import Ops
from ftworker.model.layer import Layer


class KvCache:
    """Layers whose caches are alike share a tensor, so that copying a block is one operation."""

    def __init__(
        self, ops: Ops, layers: Mapping[int, Layer], blocks: int, slots: int, dtype: torch.dtype
    ) -> None:
        by_block, by_slot = defaultdict(list), defaultdict(list)
        for index, layer in layers.items():
            if layer.mixer.cache_shape:
                by_block[layer.mixer.cache_shape].append(index)
            if layer.mixer.state_size:
                by_slot[layer.mixer.state_size].append(index)

        self.of: dict[int, Tensor] = {}  # by layer
        self._blocks = [
            self._divide(ops.new_cache(len(alike) * blocks, heads, size, dtype, kinds), alike)
            for (kinds, heads, size), alike in by_block.items()
        ]
        self._states = [
            self._divide(ops.new_states(len(alike) * slots, size), alike)
            for size, alike in by_slot.items()
        ]
        for index, layer in layers.items():
            if (owner := layer.spec.mixer.cache_of) is not None:
                self.of[index] = self.of[owner]

    def copy_block(self, source: int, target: int) -> None:
        for tensor in self._blocks:
            tensor[:, target] = tensor[:, source]

    def copy_state(self, source: int, target: int) -> None:
        for tensor in self._states:
            tensor[:, target] = tensor[:, source]

    def _divide(self, tensor: Tensor, layers: list[int]) -> Tensor:
        by_layer = torch.unflatten(tensor, 0, (len(layers), len(tensor) // len(layers)))
        self.of.update(zip(layers, by_layer, strict=True))
        return by_layer
