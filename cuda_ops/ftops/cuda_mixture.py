"""A mixture of experts on a GPU. csrc/cuda/experts.cu says what pairs and tiles are."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tvm_ffi import Module

from ftops.cuda_experts import Tiles
from ftops.cuda_matrix import DensePiece, Epilogue, empty
from ftops.cuda_products import describe, expand, multiply_into, sizes_up_to, variant_for
from ftops.cuda_quantised import GpuPiece
from ftops.matrix import Piece
from ftops.ops import Mixture
from ftops.tuning import Problem, Variant

# A launch shape is the pairs of a tile.
_PLAIN = Variant("plain_stack", 32)


@dataclass
class Experts(Problem[int]):
    kernels: Module
    wrong: Container[str]  # a layer's stacks may differ in format, and so in kernel
    mixture: Mixture
    x: Tensor  # in the model's dtype
    logits: Tensor
    residual: Tensor | None = None
    residual_scale: float = 1.0

    plain = _PLAIN

    @property
    def name(self) -> str:
        stacks = ", ".join(map(describe, (*self.mixture.up.pieces, *self.mixture.down.pieces)))
        active, count = self.mixture.routing.active, self.mixture.up.count
        return f"experts {active} of {count} in {stacks}, {self.x.dtype}"

    def variants(self, size: int) -> tuple[Variant, ...]:
        gate = self.mixture.up.pieces[0]
        if self.x.dtype == torch.float32 and gate.data.dtype != torch.int8:
            return (_PLAIN,)
        narrow, middle, wide = (variant_for(gate, pairs) for pairs in (8, 32, 64))
        pairs_each = size * self.mixture.routing.active / self.mixture.up.count
        if size <= 8:  # no expert has more than a narrow tile of pairs
            return (narrow,)
        if pairs_each <= 6:  # a wider tile would multiply mostly padding
            return narrow, middle
        return (middle, narrow, wide) if pairs_each <= 16 else (wide, middle)

    def sizes(self, largest: int) -> list[int]:
        return sizes_up_to(largest)

    def trial(self, size: int) -> Callable[[Variant], Tensor]:
        x, logits = (
            each.new_empty(size, each.shape[1]).normal_() for each in (self.x, self.logits)
        )
        return replace(self, x=x, logits=logits, residual=None).run

    def run(self, variant: Variant) -> Tensor:
        kernels, mixture, x, size = self.kernels, self.mixture, self.x, variant.shape
        tokens, count = self.logits.shape
        chosen = empty(x, torch.int32, tokens * mixture.routing.active)
        weights = empty(x, torch.float32, tokens, mixture.routing.active)
        kernels.route(chosen, weights, self.logits, *mixture.routing)
        pairs = empty(x, torch.int32, len(chosen))
        tiles = empty(x, torch.int32, min(len(pairs), len(pairs) // size + count), 3)
        kernels.sort_pairs(pairs, tiles, chosen, count, size)

        def multiply(x: Tensor, piece: Piece, dtype: torch.dtype, epilogue: Epilogue) -> Tensor:
            assert isinstance(piece, GpuPiece)
            out = empty(x, dtype, len(chosen), piece.outputs)
            own = Tiles(tiles, pairs, rows=piece.rows // count)
            self._multiply(out, x, piece, chosen, own, epilogue, variant)
            return out

        (gate, *ups), (down,) = mixture.up.pieces, mixture.down.pieces
        up = multiply(x, ups[0], torch.float32, Epilogue.of(ups[0])) if ups else None
        hidden = multiply(x, gate, x.dtype, Epilogue.of(gate, mixture.activation, up))
        results = multiply(hidden, down, x.dtype, Epilogue.of(down))
        out = empty(x, torch.float32, tokens, mixture.down.outputs)
        kernels.combine(out, results, weights, self.residual, self.residual_scale)
        return out

    def _multiply(
        self,
        out: Tensor,
        x: Tensor,
        piece: GpuPiece,
        chosen: Tensor,
        tiles: Tiles,
        epilogue: Epilogue,
        variant: Variant,
    ) -> None:
        """`out` has a row for each pair. x has one for each token, or for each pair too."""
        kernels = self.kernels
        x = piece.prepare(x, x.dtype) if isinstance(piece, DensePiece) else piece.prepare(x, chosen)
        is_wrong = variant_for(piece, variant.shape).kernel in self.wrong
        if not (variant == _PLAIN or x.dtype == torch.float32 or is_wrong):
            multiply_into(kernels, out, x, piece, epilogue, tiles, variant.shape)
        elif isinstance(piece, DensePiece):
            kernels.plain_stack(out, x, piece.data, piece.scales, epilogue, tiles)
        else:
            weights = expand(kernels, piece, x.dtype, 0, piece.rows)
            kernels.plain_stack(out, x, weights, None, epilogue, tiles)
