"""The mixer of `ftcluster.spec.Attention`."""

import torch
from torch import Tensor

from ftcluster import spec
from ftworker.model.batch import Context
from ftworker.model.loader import Loader


class Attention:
    def __init__(self, loader: Loader, mixer: spec.Attention) -> None:
        self.ops, self.spec, self.working = loader.ops, mixer, loader.working
        rank, ranks = loader.role.rank, loader.role.ranks
        self.cache_shape = mixer.kv_heads // ranks, mixer.head_size
        self.qkv = loader.matrix("query", "key", "value")
        self.query_norm = loader.norm("query_norm", mixer.head_norm)
        self.key_norm = loader.norm("key_norm", mixer.head_norm)
        self.output = loader.matrix("output")
        self.slopes = None
        if mixer.alibi_slopes:
            self.slopes = self.ops.constant(torch.tensor(mixer.alibi_slopes).chunk(ranks)[rank])

    def forward(
        self, x: Tensor, residual: Tensor | None, scale: float, cache: Tensor, context: Context
    ) -> Tensor:
        """attention(x) + scale * residual, for the tokens that are kept. All are cached."""
        ops, mixer = self.ops, self.spec
        qkv = ops.linear(x, self.qkv, self.working)
        rotation = context.rotations[mixer.rotary] if mixer.rotary else None
        query = ops.rotate_and_store(
            qkv, cache, context.paging.slots, rotation, self.query_norm, self.key_norm
        )
        paging = context.kept.paging if context.kept else context.paging
        mixed = ops.attend(
            context.keep(query), cache, paging, mixer.scale, mixer.window, self.slopes
        )
        return ops.linear(mixed, self.output, torch.float32, None, residual, scale)
