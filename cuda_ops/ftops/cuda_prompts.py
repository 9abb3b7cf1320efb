"""Attention for a prompt's chunk by torch's fused kernels, on a copy of its K and V.

torch has kernels for instructions that ours do not use, such as Hopper's. They take no mask but the
causal one, so every other row of a step stays with `PagedAttention`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ftcluster.spec import BLOCK_TOKENS, blocks_for
from ftops.cuda_attention import PagedAttention
from ftops.ops import Chunk
from ftops.tuning import Problem, Tuner, Variant

_FUSED, _PAGED = Variant("torch_attention"), Variant("paged")

_TOKENS = (256, 1024, 4096)  # the most in a chunk of each size
_TRIAL_PAST = 4096  # keys before a chunk that is not the first
_WIDEST_HEAD = 256
_GATHER_BYTES = 128 << 20  # of K and V at a time, or else one head's
# cuDNN, which torch may choose, compiles a plan for each new length. So there are only a few.
_LENGTH_STEP = 256


class Size(NamedTuple):
    tokens: int
    is_first: bool

    def __str__(self) -> str:
        return f"{self.tokens} tokens of a {'first' if self.is_first else 'later'} chunk"


@dataclass
class Prompts(Problem[Size]):
    tuner: Tuner
    step: PagedAttention

    plain = _PAGED

    @property
    def name(self) -> str:
        return self.step.name

    def variants(self, size: Size) -> tuple[Variant, ...]:
        return _FUSED, _PAGED

    def sizes(self, largest: Size) -> list[Size]:
        sizes = (Size(n, is_first) for n in _TOKENS for is_first in (True, False))
        return [s for s in sizes if s.tokens <= largest.tokens and self._takes(_trial_chunk(s))]

    def trial(self, size: Size) -> Callable[[Variant], Tensor]:
        chunk = _trial_chunk(size)
        step = self.step.made_up(1, chunk.start, chunk.end)
        return lambda variant: _fused(step, chunk) if variant == _FUSED else self._paged(step)

    def attend(self) -> Tensor:
        """The whole step: each chunk for which torch is chosen, and the runs of rows between."""
        step = self.step
        self.tuner.tune(self, Size(_most(len(step.query)), True))  # a warm-up has no long rows
        fused = [chunk for chunk in step.paging.chunks if self._choose(chunk) == _FUSED]
        if not fused:
            return self._paged(step)

        parts, row, token = [], 0, 0
        for chunk in fused:
            if token < chunk.first:
                parts.append(
                    self._paged(step.part(slice(row, chunk.row), slice(token, chunk.first)))
                )
            parts.append(_fused(step, chunk))
            row, token = chunk.row + 1, chunk.first + chunk.tokens
        if token < len(step.query):
            rows, tokens = len(step.paging.block_tables), len(step.query)
            parts.append(self._paged(step.part(slice(row, rows), slice(token, tokens))))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _choose(self, chunk: Chunk) -> Variant:
        if not self._takes(chunk):
            return _PAGED
        return self.tuner.choose(self, Size(_most(chunk.tokens), chunk.start == 0))

    def _takes(self, chunk: Chunk) -> bool:
        step, scoring = self.step, self.step.scoring
        is_causal = not scoring.window or chunk.end <= scoring.window
        is_unbiased = scoring.slopes is None and scoring.sinks is None and not scoring.growth
        has_values = step.cache.shape[1] == 2
        fits = step.suits_tensor_cores and step.value_size <= _WIDEST_HEAD
        return is_causal and is_unbiased and has_values and fits

    def _paged(self, step: PagedAttention) -> Tensor:
        return step.run(self.tuner.choose(step, step.size))


def _most(tokens: int) -> int:
    return next((most for most in _TOKENS if tokens <= most), _TOKENS[-1])


def _trial_chunk(size: Size) -> Chunk:
    start = 0 if size.is_first else _TRIAL_PAST
    return Chunk(0, 0, start, start + size.tokens)


def _fused(step: PagedAttention, chunk: Chunk) -> Tensor:
    table = step.paging.block_tables[chunk.row, : blocks_for(chunk.end)]
    pages = step.cache.permute(1, 2, 0, 3)  # [kind, KV head, block, its values]
    query = step.query[chunk.first : chunk.first + chunk.tokens].transpose(0, 1)
    group = len(query) // pages.shape[1]
    kv_heads = max(1, _GATHER_BYTES // (len(table) * pages[:, 0, 0].nbytes))

    results = []
    for own, stored in zip(query.split(kv_heads * group), pages.split(kv_heads, 1), strict=True):
        gathered = stored.index_select(2, table).unflatten(3, (BLOCK_TOKENS, -1)).flatten(2, 3)
        keys, values = gathered[:, None, :, : chunk.end]  # later slots may hold NaN
        results.append(_causal(own[None], keys, values, step.scoring.scale)[0].transpose(0, 1))
        del gathered, keys, values  # so that the next heads take their memory
    return torch.cat(results, 1).flatten(1).contiguous()


def _causal(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """All are [1, heads, positions, size]. The queries are those of the last positions."""
    attention, tokens = functional.scaled_dot_product_attention, query.shape[2]
    if tokens == keys.shape[2]:
        padding = 0, 0, 0, -tokens % _LENGTH_STEP
        query, keys, values = (functional.pad(x, padding) for x in (query, keys, values))
        out = attention(query, keys, values, is_causal=True, scale=scale, enable_gqa=True)
        return out[:, :, :tokens]

    # Importing this takes a second, which a worker on a CPU should not have to wait for.
    from torch.nn.attention.bias import causal_lower_right

    mask = causal_lower_right(0, 0)  # given the real lengths, it allocates their product
    mask.seq_len_q, mask.seq_len_kv = tokens, keys.shape[2]
    return attention(query, keys, values, mask, scale=scale, enable_gqa=True)
