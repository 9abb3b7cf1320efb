"""The two kinds of part in a layer. Each gives its result plus scale * residual, in float32.

The result is summed over the stage's ranks, so only one of them is given the residual.
"""

from abc import ABC, abstractmethod

from torch import Tensor

from ftworker.model.batch import Context


class Mixer(ABC):
    cache_shape: tuple[int, int, int] | None = None  # on this rank: kinds, KV heads, head size
    state_size: int = 0

    @abstractmethod
    def forward(
        self, x: Tensor, residual: Tensor | None, scale: float, cache: Tensor, context: Context
    ) -> Tensor:
        """For the tokens that are kept. All of them reach the cache."""


class Mlp(ABC):
    @abstractmethod
    def forward(self, x: Tensor, residual: Tensor | None, scale: float, context: Context) -> Tensor:
        """x has only the tokens that are kept."""
