"""The KV cache of a stage's layers."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ftops.ops import Ops
from ftworker.model.layer import Layer


class KvCache:
    """Layers whose caches are alike share a tensor, so that copying a block is one operation."""

    def __init__(self, ops: Ops, layers: Sequence[Layer], blocks: int, dtype: torch.dtype) -> None:
        alike = defaultdict(list)
        for layer in layers:
            alike[layer.mixer.cache_shape].append(layer)
        self.of: dict[Layer, Tensor] = {}
        self._tensors: list[Tensor] = []
        for shape, group in alike.items():
            tensor = ops.new_cache(len(group) * blocks, *shape, dtype)
            self._tensors.append(tensor.unflatten(0, (len(group), blocks)))
            self.of.update(zip(group, self._tensors[-1], strict=True))

    def copy_block(self, source: int, target: int) -> None:
        for tensor in self._tensors:
            tensor[:, target] = tensor[:, source]
