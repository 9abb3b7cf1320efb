"""Attention on a GPU by our own kernels, which read the paged cache where it lies."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from tvm_ffi import Module

from ftcluster.spec import BLOCK_TOKENS, blocks_for
from ftops.cuda_matrix import empty
from ftops.ops import Paging, Scoring
from ftops.tuning import Problem, Variant

# Each row's keys are split over several blocks, so that one long row cannot leave the card idle.
# A launch shape is the fewest keys in a split.
_PLAIN = Variant("plain_attention", 256)
_FINE, _MIDDLE, _COARSE = (Variant("flash", keys) for keys in (128, 512, 2048))

_WIDEST_KEY, _WIDEST_VALUE = 576, 512
_MOST_SPLITS = 32
_MOST_PARTIALS = 1 << 24  # values. So many queries fill a card with fewer splits.

# By the most tokens of a step: the rows of its trial, and the variants. Up to 8 tokens may be one
# stream and its drafts, whose keys are read once for all of them, so they are split as one is.
_BY_TOKENS = {
    8: (1, (_FINE, _MIDDLE, _COARSE)),
    32: (24, (_MIDDLE, _FINE, _COARSE)),
    128: (64, (_COARSE, _MIDDLE, _FINE)),
}
CONTEXTS = (512, 4096, 16384)  # keys of the longest row: the sizes that have choices of their own
_TRIAL_CACHE_BYTES = 256 << 20  # a trial's rows share blocks beyond this


class Size(NamedTuple):
    tokens: int
    keys: int

    def __str__(self) -> str:
        return f"{self.tokens} tokens and {self.keys} keys"


@dataclass
class PagedAttention(Problem[Size]):
    kernels: Module
    query: Tensor
    cache: Tensor
    paging: Paging
    scoring: Scoring
    value_size: int

    plain = _PLAIN

    @property
    def name(self) -> str:
        _, heads, head_size = self.query.shape
        shape = f"{heads}/{self.cache.shape[2]} heads of {head_size}/{self.value_size}"
        return f"attention {shape}, window {self.scoring.window}, {self.query.dtype}"

    @property
    def longest(self) -> int:
        """At least the keys that any token sees. A step's tables are as wide as its longest row."""
        keys = self.paging.block_tables.shape[1] * BLOCK_TOKENS
        return min(keys, self.scoring.window or keys)

    @property
    def size(self) -> Size:
        tokens = next((most for most in _BY_TOKENS if len(self.query) <= most), max(_BY_TOKENS))
        return Size(tokens, _context_of(self.longest))

    @property
    def suits_tensor_cores(self) -> bool:
        whole_pieces = self.query.shape[2] % 8 == 0 and self.value_size % 8 == 0
        fits = self.query.shape[2] <= _WIDEST_KEY and self.value_size <= _WIDEST_VALUE
        return whole_pieces and fits and self.query.dtype != torch.float32

    def variants(self, size: Size) -> list[Variant]:
        if not self.suits_tensor_cores:
            return [_PLAIN]
        _, variants = _BY_TOKENS[size.tokens]
        return [variant for variant in variants if variant.shape <= size.keys]

    def sizes(self, largest: Size) -> list[Size]:
        """A warm-up has many tokens but short rows, so it bounds only the first."""
        most_keys = _context_of(self.scoring.window or CONTEXTS[-1])
        sizes = (Size(tokens, keys) for tokens in _BY_TOKENS for keys in CONTEXTS)
        return [size for size in sizes if size.tokens <= largest.tokens and size.keys <= most_keys]

    def trial(self, size: Size) -> Callable[[Variant], Tensor]:
        rows, _ = _BY_TOKENS[size.tokens]
        return self.made_up(rows, size.keys - 1, size.keys).run

    def made_up(self, rows: int, start: int, end: int) -> Self:
        """A step of rows that all hold these positions, on a cache of its own."""

        def count_to(count: int) -> Tensor:
            return torch.arange(count, dtype=torch.int32, device=self.query.device)

        wanted, tokens = rows * blocks_for(end), end - start
        blocks = min(wanted, _TRIAL_CACHE_BYTES // self.cache[0].nbytes)
        positions = (start + count_to(tokens)).repeat(rows)
        paging = self.paging._replace(
            row_starts=tokens * count_to(rows + 1),
            block_tables=(count_to(wanted) % blocks).view(rows, -1),
            positions=positions,
            visible=positions + 1,
            chunks=(),
        )
        query = self.query.new_empty(len(positions), *self.query.shape[1:]).normal_()
        cache = self.cache.new_empty(blocks, *self.cache.shape[1:]).normal_()
        return replace(self, query=query, cache=cache, paging=paging)

    def part(self, rows: slice, tokens: slice) -> Self:
        """Some neighbouring rows, and their tokens, as a step of their own."""
        whole = self.paging
        paging = whole._replace(
            row_starts=whole.row_starts[rows.start : rows.stop + 1] - tokens.start,
            block_tables=whole.block_tables[rows],
            positions=whole.positions[tokens],
            visible=whole.visible[tokens],
            chunks=(),
        )
        return replace(self, query=self.query[tokens], paging=paging)

    def run(self, variant: Variant) -> Tensor:
        query, paging = self.query, self.paging
        tokens, heads, _ = query.shape
        out = empty(query, query.dtype, tokens, heads * self.value_size)
        affordable = _MOST_PARTIALS // max(1, out.numel())
        splits = min(math.ceil(self.longest / variant.shape), affordable, _MOST_SPLITS)
        partials = log_sums = None
        if splits > 1:
            partials = empty(query, torch.float32, tokens * heads, splits, self.value_size)
            log_sums = empty(query, torch.float32, tokens * heads, splits)
        where = paging.row_starts, paging.block_tables, paging.positions, paging.visible
        launch = variant.shape, variant == _PLAIN
        self.kernels.attend(
            out, partials, log_sums, query, self.cache, *where, *self.scoring, *launch
        )
        return out


def _context_of(keys: int) -> int:
    return next((most for most in CONTEXTS if keys <= most), CONTEXTS[-1])
