"""What every mixer says about itself. A mixer is the part of a layer that sees other tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ftcluster.records import DTYPE_BYTES, Dtype, Frozen
from ftcluster.spec.blocks import BLOCK_TOKENS
from ftcluster.spec.positions import PrefixMarks, Rotary
from ftcluster.spec.weights import Weight


class Mixer(Frozen, ABC):
    rotary: Rotary | None = None
    prefix_marks: PrefixMarks | None = None
    cache_of: int | None = None  # an earlier layer whose cache it reads, in place of one of its own

    @abstractmethod
    def weights(self, hidden: int) -> Iterator[Weight]: ...

    @property
    @abstractmethod
    def divided(self) -> dict[str, int]:
        """The sizes that a stage's ranks divide, by how a message names them."""

    @abstractmethod
    def context_flops(self, context: int) -> int:
        """What a token at the end of the context costs, besides its products with the weights."""

    def reach(self, context: int) -> int:
        """How many of the context's positions a token at its end attends to."""
        return context

    def cache_shape(self, ranks: int) -> tuple[int, int, int] | None:
        """What one rank caches of a token, if anything: kinds, KV heads, head size."""
        return None

    def block_bytes(self, dtype: Dtype, ranks: int) -> int:
        """The size of one block of the KV cache, on one rank."""
        shape = self.cache_shape(ranks)
        return BLOCK_TOKENS * math.prod(shape) * DTYPE_BYTES[dtype] if shape else 0

    def state_bytes(self, ranks: int) -> int:
        """The size of one sequence's recurrent state, on one rank."""
        return 0
