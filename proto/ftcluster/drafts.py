"""The sizes on which the coordinator and a last stage agree for draft tokens."""

from typing import NamedTuple

from ftcluster.spec import ModelSpec, blocks_for

# Draft tokens may fill a step up to this many tokens.
FREE_ROWS = 16
# A draft model reads at most this much of a prompt between two steps.
DRAFT_READ_TOKENS = 256
# For each window, its errors at so many positions are kept: a float32 for each token id.
KEPT_ERRORS = 32
_WINDOW_TOKENS = 1024


class DraftCache(NamedTuple):
    """A draft model's KV cache: a window of so many tokens for each of a few sequences."""

    windows: int
    tokens: int

    @property
    def window_blocks(self) -> int:
        return blocks_for(self.tokens)

    @property
    def blocks(self) -> int:
        return self.windows * self.window_blocks


def draft_cache(draft: ModelSpec, max_running: int) -> DraftCache:
    tokens = min(_WINDOW_TOKENS, draft.long_after or draft.max_positions)
    return DraftCache(min(max_running, FREE_ROWS // 2), tokens)
