"""The mixer of `ftcluster.spec.LatentAttention`. A token is cached as [rotary key, latent]."""

import torch
from torch import Tensor

from ftcluster import spec
from ftops.matrix import Dense, Matrix, Rows
from ftops.ops import Scoring
from ftworker.model.batch import Context
from ftworker.model.loader import Loader
from ftworker.model.parts import Mixer


class LatentAttention(Mixer):
    def __init__(self, loader: Loader, mixer: spec.LatentAttention) -> None:
        self.ops, self.spec, self.working = loader.ops, mixer, loader.working
        self.heads = mixer.heads // loader.role.ranks
        self.cache_shape = mixer.cache_shape(loader.role.ranks)
        self.query_down = loader.matrix("query_down") if mixer.query_rank else None
        self.query_norm = loader.norm("query_norm", mixer.norm if mixer.query_rank else None)
        queries = loader.rows("query").unweave(mixer.plain_size, mixer.rotary_size)
        self.plain_query, self.rotary_query = map(loader.pack, queries)
        cached = loader.rows("latent").unweave(mixer.latent_size, mixer.rotary_size)
        self.latent, self.rotary_key = map(loader.pack, cached)
        self.latent_norm = loader.norm("latent_norm", mixer.norm)
        self.key_up, self.value_up = self._by_head(loader)
        self.output = loader.matrix("output")

    def forward(
        self, x: Tensor, residual: Tensor | None, scale: float, cache: Tensor, context: Context
    ) -> Tensor:
        ops, mixer, working = self.ops, self.spec, self.working
        latent = ops.norm(ops.linear(x, self.latent, torch.float32), self.latent_norm, working)
        key = ops.concatenate(ops.linear(x, self.rotary_key, working), latent)
        if self.query_down and self.query_norm:
            x = ops.norm(ops.linear(x, self.query_down, torch.float32), self.query_norm, working)
        plain = ops.linear_by_head(ops.linear(x, self.plain_query, working), self.key_up)
        queries = ops.concatenate(ops.linear(x, self.rotary_query, working), plain, self.heads)

        rotation = context.rotations[mixer.rotary] if mixer.rotary else None
        both = ops.concatenate(queries, key)
        query = context.keep(ops.rotate_and_store(both, cache, context.paging.slots, rotation))
        scoring = Scoring(mixer.scale)
        mixed = ops.attend(query, cache, context.kept_paging, scoring, mixer.latent_size)
        values = ops.linear_by_head(mixed, self.value_up)
        return context.reduce(ops.linear(values, self.output, torch.float32, None, residual, scale))

    def _by_head(self, loader: Loader) -> tuple[Matrix, Matrix]:
        def read(module: str) -> Tensor:
            return torch.unflatten(loader.floats(module), 0, (self.heads, -1))

        def stack(maps: Tensor) -> Matrix:
            by_head = ([Rows(Dense(each, loader.dtype))] for each in maps)
            return self.ops.pack_stack(by_head, loader.dtype)

        if self.spec.split_up:
            return stack(read("key_up")), stack(read("value_up"))
        keys, values = read("latent_up").tensor_split([self.spec.plain_size], dim=1)
        return stack(keys.mT), stack(values)
