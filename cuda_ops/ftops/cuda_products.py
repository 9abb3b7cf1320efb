"""x Wᵀ and its epilogue on a GPU, by one of our kernels or by cuBLAS."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from tvm_ffi import Module

from ftops.cuda_experts import NO_TILES, Tiles
from ftops.cuda_matrix import DensePiece, Epilogue, empty
from ftops.cuda_quantised import GpuPiece, QuantisedPiece
from ftops.matrix import Piece
from ftops.tuning import Problem, Variant

CUBLAS = Variant("cublas")

_MOST_FEW_ROWS = 32


def variant_for(piece: Piece, tokens: int) -> Variant:
    """The kernel of ours whose blocks take so many tokens."""
    kernel = "few_rows" if tokens <= _MOST_FEW_ROWS else "tiled"
    return Variant(f"quantised_{kernel}" if isinstance(piece, QuantisedPiece) else kernel, tokens)


# A launch shape is the tokens of a block. Each block of a few-row kernel reads all of its tokens'
# x, which soon rivals the reading of the weights. But cuBLAS needs narrow weights expanded first.
_FEW_8, _FEW_16, _FEW_32 = (Variant("few_rows", tokens) for tokens in (8, 16, 32))
_CODES_8, _CODES_32 = (Variant("quantised_few_rows", tokens) for tokens in (8, 32))
_TILED_64, _TILED_128 = (Variant("tiled", tokens) for tokens in (64, 128))
_CODES_64 = Variant("quantised_tiled", 64)

# By the most tokens. Steps of 1 to 8 are one size, and read each weight once.
_FOR_16_BITS = {
    8: (_FEW_8, CUBLAS),
    16: (_FEW_16, _FEW_8, CUBLAS),
    32: (CUBLAS, _FEW_32, _FEW_16),
    64: (CUBLAS, _FEW_32),
}
_FOR_INT8 = {
    8: (_FEW_8, CUBLAS),
    16: (_FEW_32, _FEW_8, CUBLAS),
    64: (_FEW_32, _TILED_64, CUBLAS),
    256: (_TILED_64, _TILED_128, _FEW_32, CUBLAS),
    512: (_TILED_128, _TILED_64, CUBLAS),
    2048: (CUBLAS, _TILED_128),
}
_FOR_CODES = {
    8: (_CODES_8, CUBLAS),
    16: (_CODES_32, _CODES_8, CUBLAS),
    64: (_CODES_32, _CODES_64, CUBLAS),
    256: (CUBLAS, _CODES_64, _CODES_32),
    512: (CUBLAS, _CODES_64),
}

_SIZES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048)
_BAND_VALUES = 1 << 25  # about the most weights that are expanded for cuBLAS at a time
_BAND_ROWS = 256  # a band is a multiple of this, to fill cuBLAS's tiles


def size_of(tokens: int) -> int:
    return next((size for size in _SIZES if tokens <= size), _SIZES[-1])


def sizes_up_to(largest: int) -> list[int]:
    return [size for size in _SIZES if size <= largest]


def describe(piece: Piece) -> str:
    """Its shape and format."""
    gated = " gated" if piece.gated else ""
    if not isinstance(piece, QuantisedPiece):
        return f"{len(piece.data)}x{piece.data.shape[1]}{gated} {piece.data.dtype}"
    panels, bits = piece.panels, piece.data.shape[2]
    kind = "float" if panels.is_float else "int" if panels.table is None else "table"
    return f"{piece.rows}x{piece.columns}{gated} {kind}{bits}/{panels.group}/{panels.block}"


def expand(kernels: Module, piece: Piece, dtype: torch.dtype, first: int, end: int) -> Tensor:
    """Some rows of a quantised or int8 matrix, as floats."""
    if isinstance(piece, QuantisedPiece):
        weights = empty(piece.data, dtype, end - first, piece.columns)
        rows = torch.arange(first, end, dtype=torch.int32, device=weights.device) if first else None
        kernels.expand(weights, rows, piece.panels)
        return weights
    assert isinstance(piece, DensePiece) and piece.scales is not None
    weights = empty(piece.data, dtype, end - first, piece.data.shape[1])
    kernels.dequantize(weights, piece.data[first:end], piece.scales[first:end])
    return weights


def multiply_into(
    kernels: Module,
    out: Tensor,
    x: Tensor,
    piece: GpuPiece,
    epilogue: Epilogue,
    tiles: Tiles,
    tokens: int,
) -> None:
    """By the kernel that `variant_for` names."""
    few = tokens <= _MOST_FEW_ROWS
    if isinstance(piece, QuantisedPiece):
        kernel = kernels.quantised_linear if few else kernels.quantised_tiled_linear
        kernel(out, x, piece.panels, epilogue, tiles, tokens)
    else:
        kernel = kernels.linear if few else kernels.tiled_linear
        kernel(out, x, piece.data, piece.scales, epilogue, tiles, tokens)


@dataclass
class Product(Problem[int]):
    kernels: Module
    piece: GpuPiece
    x: Tensor  # as the piece has prepared it
    dtype: torch.dtype  # of the result: that of x, or float32
    epilogue: Epilogue

    plain = CUBLAS

    @property
    def name(self) -> str:
        finish = "" if self.epilogue.is_idle else " with an epilogue"
        return f"linear {describe(self.piece)}, {self.x.dtype} to {self.dtype}{finish}"

    def variants(self, size: int) -> tuple[Variant, ...]:
        if self.x.dtype == torch.float32:
            return (CUBLAS,)
        if isinstance(self.piece, QuantisedPiece):
            table = _FOR_CODES
        else:
            table = _FOR_INT8 if self.piece.data.dtype == torch.int8 else _FOR_16_BITS
        return next((variants for most, variants in table.items() if size <= most), (CUBLAS,))

    def sizes(self, largest: int) -> list[int]:
        return sizes_up_to(largest)

    def trial(self, size: int) -> Callable[[Variant], Tensor]:
        def resized(name: str) -> Tensor | None:
            term: Tensor | None = getattr(self.epilogue, name)
            return None if term is None else term.new_zeros(size, *term.shape[1:])

        terms = {name: resized(name) for name in ("offsets", "times", "residual")}
        x = self.x.new_empty(size, self.x.shape[1]).normal_()
        return replace(self, x=x, epilogue=self.epilogue._replace(**terms)).run  # type: ignore[arg-type]

    def run(self, variant: Variant) -> Tensor:
        if variant == CUBLAS:
            return self._by_cublas()
        out = empty(self.x, self.dtype, len(self.x), self.piece.outputs)
        multiply_into(self.kernels, out, self.x, self.piece, self.epilogue, NO_TILES, variant.shape)
        return out

    def _by_cublas(self) -> Tensor:
        x, rows, outputs = self.x, self.piece.rows, self.piece.outputs
        sums = empty(x, self.dtype, len(x), rows)
        mm = torch.mm if self.dtype == x.dtype else partial(torch.mm, out_dtype=self.dtype)
        if self.piece.data.is_floating_point():
            mm(x, self.piece.data.T, out=sums)
        else:
            for first, end in _bands(rows, x.shape[1]):
                weights = expand(self.kernels, self.piece, x.dtype, first, end)
                mm(x, weights.T, out=sums[:, first:end])
                del weights  # so that the next band takes its memory
        out = sums if rows == outputs else empty(x, self.dtype, len(x), outputs)
        if out is not sums or not self.epilogue.is_idle:
            self.kernels.finish_linear(out, sums, self.epilogue)
        return out


def _bands(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    count = math.ceil(rows * columns / _BAND_VALUES)
    each = math.ceil(rows / count / _BAND_ROWS) * _BAND_ROWS
    return ((first, min(first + each, rows)) for first in range(0, rows, each))
