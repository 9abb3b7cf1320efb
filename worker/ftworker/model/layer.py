"""One transformer layer, for every model family. It computes through ops, so it can be taped."""

from collections.abc import Callable

import torch
from torch import Tensor

from ftops.ops import Matrix, Norm, Paging, Rotation
from ftworker.model.batch import SampledPositions
from ftworker.model.parts import Parts

# Sums a tensor over a stage's ranks, in place.
Reduce = Callable[[Tensor], Tensor]


class Layer:
    def __init__(self, parts: Parts, index: int) -> None:
        self.ops, self.spec = parts.ops, parts.spec
        self.working = self.ops.working_dtype(parts.dtype)
        self.leads = parts.role.rank == 0
        self.scale, self.window = self.spec.attention_scales[index], self.spec.windows[index]
        self.slopes = None
        if self.spec.alibi_slopes:
            slopes = torch.tensor(self.spec.alibi_slopes, device=self.ops.device)
            self.slopes = slopes.chunk(parts.role.ranks)[parts.role.rank].clone()

        at = f"layers.{index}."
        self.attention_norm = parts.norm(at + "attention_norm")
        self.qkv = parts.matrix(at + "query", at + "key", at + "value")
        self.query_norm, self.key_norm = parts.norm(at + "query_norm"), parts.norm(at + "key_norm")
        self.output = parts.matrix(at + "output")
        self.attention_post_norm = parts.norm(at + "attention_post_norm")
        self.mlp_norm = parts.norm(at + "mlp_norm")
        if parts.has(at + "gate"):
            self.up = parts.matrix(at + "gate", at + "up", gated=True)
        else:
            self.up = parts.matrix(at + "up")
        self.down = parts.matrix(at + "down")
        self.mlp_post_norm = parts.norm(at + "mlp_post_norm")

    def forward(
        self,
        x: Tensor,
        cache: Tensor,
        paging: Paging,
        rotation: Rotation | None,
        reduce: Reduce,
        only: SampledPositions | None = None,
    ) -> Tensor:
        """With `only`, the other tokens go no further than the cache, and are not in the result."""
        ops, working = self.ops, self.working

        normed, residual = self._branch(x, self.attention_norm)
        qkv = ops.linear(normed, self.qkv, working)
        query = ops.rotate_and_store(
            qkv, cache, paging.slots, rotation, self.query_norm, self.key_norm
        )
        if only:
            kept = (each.index_select(0, only.tokens) for each in (x, normed, residual, query))
            (x, normed, residual, query), paging = kept, only.paging
            if not len(x):
                return x
        attended = ops.attend(query, cache, paging, self.scale, self.window, self.slopes)
        mixed = self._merge(attended, self.output, self.attention_post_norm, residual, reduce)

        if self.spec.residual == "parallel":
            normed = ops.norm(x, self.mlp_norm, working) if self.mlp_norm else normed
            residual = mixed
        else:
            normed, residual = self._branch(mixed, self.mlp_norm)
        hidden = ops.linear(normed, self.up, working, self.spec.activation)
        return self._merge(hidden, self.down, self.mlp_post_norm, residual, reduce)

    def _branch(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """A branch's input, and the residual to which its output is added."""
        if norm is None:
            return x, x
        if self.spec.residual == "normalised":
            normed = self.ops.norm(x, norm, torch.float32)
            return normed, normed
        return self.ops.norm(x, norm, self.working), x

    def _merge(
        self, x: Tensor, matrix: Matrix, post_norm: Norm | None, residual: Tensor, reduce: Reduce
    ) -> Tensor:
        """Project a branch's output and add it to the residual stream."""
        if post_norm:
            projected = reduce(self.ops.linear(x, matrix, torch.float32))
            return self.ops.norm(projected, post_norm, torch.float32, residual)
        once = residual if self.leads else None
        scale = self.spec.residual_scale
        return reduce(self.ops.linear(x, matrix, torch.float32, None, once, scale))
