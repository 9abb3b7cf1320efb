"""The ops on an NVIDIA GPU: the kernels in csrc/cuda, and cuBLAS for large products.

No op waits for the GPU or reads a tensor's values on the host, so a graph can capture them all.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ftcluster.errors import UserError
from ftcluster.formats import Quantised
from ftcluster.linux import usable_cores
from ftcluster.spec import BLOCK_TOKENS, Activation
from ftops import library
from ftops.cpu import CpuOps
from ftops.cuda_device import Gpu, is_out_of_memory, require_gpu, unusable
from ftops.cuda_matrix import DensePiece, store_dense
from ftops.cuda_quantised import QuantisedPiece, store_quantised
from ftops.matrix import Dense, Matrix, Piece, Source
from ftops.ops import Draws, Norm, Ops, Paging, Rotation

_ACTIVATIONS: tuple[Activation | None, ...] = (None, "gelu", "gelu_tanh", "relu", "silu")

# The most tokens for which the few-row kernel is used. Each of its blocks reads all of x, which
# beyond this rivals the reading of the weights. Narrower weights would first be expanded.
_FEW_ROWS = {torch.float32: 0, torch.bfloat16: 16, torch.float16: 16, torch.int8: 64}
_FEW_QUANTISED_ROWS = 64

_ATTENTION_TILE = 64  # queries in a block, and keys in its smallest share
_ATTENTION_BLOCKS = 8  # for each multiprocessor: a few waves, so that uneven rows even out
_MOST_SPLITS = 32


class _Epilogue(NamedTuple):
    """What follows a product, as the kernels take it."""

    bias: Tensor | None
    residual: Tensor | None
    residual_scale: float
    activation: int
    gated: bool


class CudaOps(Ops):
    def __init__(self, index: int) -> None:
        require_gpu(index)
        self._kernels = library.load("cuda")
        card = torch.cuda.get_device_properties(index)
        self.name = f"sm_{card.major}{card.minor}"
        self._multiprocessors: int = card.multi_processor_count
        # Otherwise cuBLAS may add up partial sums in 16 bits, or round float32 inputs to TF32.
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        try:
            self.gpu = Gpu(index)
            self.device = self.gpu.device
            # An old driver, or a build for another card, shows only when a kernel is launched.
            self.gpu.download(self.log_sum_exp(torch.zeros(1, 1, device=self.device)))
        except RuntimeError as error:
            raise unusable(index, error) from error

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _pack(self, source: Source, bias: Tensor | None, gated: bool) -> Piece:
        # A matrix carved out of the last plan's KV cache would keep all of that from the next.
        torch.cuda.empty_cache()
        try:
            if isinstance(source, Dense):
                return store_dense(source, bias, gated, self.device)
            return store_quantised(source, bias, gated, self.device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"GPU {self.gpu.index} ran out of memory for its weights: stop other programs on "
                "it, give the worker a lower --memory, add a worker, or use a quantised model"
            ) from None

    def round_to_int4(self, weight: Tensor) -> Quantised:
        return self._host.round_to_int4(weight)

    @cached_property
    def _host(self) -> CpuOps:
        return CpuOps(len(usable_cores()))

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        return self._new(dtype, blocks, 2, kv_heads, BLOCK_TOKENS * head_size)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        (piece,) = table.pieces
        if isinstance(piece, QuantisedPiece):
            out = self._new(torch.float32, len(ids), piece.columns)
            self._kernels.expand(out, ids, piece.planes)
            return out[:, : table.inputs].contiguous()
        assert isinstance(piece, DensePiece)
        out = self._new(torch.float32, len(ids), table.inputs)
        self._kernels.embed(out, piece.data, piece.scales, ids)
        return piece.channels.mean.addcmul(out, piece.channels.spread) if piece.channels else out

    def norm(
        self, x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None
    ) -> Tensor:
        out = self._new(dtype, *x.shape)
        self._kernels.norm(out, x, norm.weight, norm.bias, residual, norm.eps, norm.rms)
        return out

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        dtype: torch.dtype,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
    ) -> Tensor:
        def multiply(
            piece: Piece,
            activation: Activation | None,
            dtype: torch.dtype,
            residual: Tensor | None = None,
        ) -> Tensor:
            code = _ACTIVATIONS.index(activation)
            epilogue = _Epilogue(piece.bias, residual, residual_scale, code, piece.gated)
            if isinstance(piece, QuantisedPiece):
                return self._multiply_quantised(x.to(matrix.dtype), piece, dtype, epilogue)
            assert isinstance(piece, DensePiece)
            return self._multiply_dense(x, piece, matrix.dtype, dtype, epilogue)

        if len(matrix.pieces) == 1:
            return multiply(matrix.pieces[0], activation, dtype, residual)
        if matrix.gated:
            gate, up = matrix.pieces
            y = multiply(gate, activation, dtype) * multiply(up, None, dtype)
        else:
            y = torch.cat([multiply(piece, activation, dtype) for piece in matrix.pieces], 1)
        return y if residual is None else y.add_(residual, alpha=residual_scale)

    def _multiply_dense(
        self,
        x: Tensor,
        piece: DensePiece,
        model: torch.dtype,
        dtype: torch.dtype,
        epilogue: _Epilogue,
    ) -> Tensor:
        weights, scales, offsets = piece.data, piece.scales, None
        if piece.channels:
            x, offsets = x * piece.channels.spread, (x * piece.channels.mean).sum(1)
        if scales is None:
            x = x.to(weights.dtype)
        else:  # int8 weights meet x on the tensor cores, which take no float32
            x = x.to(torch.bfloat16 if model == torch.float32 else model)
        x = _padded(x, weights.shape[1])
        # The kernels give their results in the type of x, or in float32.
        given = dtype if dtype == x.dtype else torch.float32

        if len(x) <= _FEW_ROWS[weights.dtype]:
            out = self._new(given, len(x), piece.outputs)
            self._kernels.linear(out, x, weights, scales, offsets, *epilogue)
            return out.to(dtype)
        if scales is not None:
            weights = self._new(x.dtype, *weights.shape)
            self._kernels.dequantize(weights, piece.data, scales)
        return self._multiply_many(x, weights, piece.outputs, given, offsets, epilogue).to(dtype)

    def _multiply_quantised(
        self, x: Tensor, piece: QuantisedPiece, dtype: torch.dtype, epilogue: _Epilogue
    ) -> Tensor:
        if piece.order is None:
            x = _padded(x, piece.columns)
        else:
            x = functional.pad(x, (0, 1)).index_select(1, piece.order)
        if len(x) <= _FEW_QUANTISED_ROWS and x.dtype != torch.float32:
            out = self._new(dtype, len(x), piece.outputs)
            self._kernels.quantised_linear(out, x, *epilogue, piece.planes)
            return out
        weights = self._new(x.dtype, len(piece.data), piece.columns)
        self._kernels.expand(weights, None, piece.planes)
        return self._multiply_many(x, weights, piece.outputs, dtype, None, epilogue)

    def _multiply_many(
        self,
        x: Tensor,
        weights: Tensor,
        outputs: int,
        dtype: torch.dtype,
        offsets: Tensor | None,
        epilogue: _Epilogue,
    ) -> Tensor:
        """With cuBLAS."""
        sums = x @ weights.T if dtype == x.dtype else torch.mm(x, weights.T, out_dtype=dtype)
        out = sums if len(weights) == outputs else self._new(dtype, len(x), outputs)
        terms = (offsets, epilogue.bias, epilogue.residual)
        if out is not sums or epilogue.activation or any(term is not None for term in terms):
            self._kernels.finish_linear(out, sums, offsets, *epilogue)
        return out

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._new(torch.float32, len(positions), 2, len(frequencies))
        self._kernels.angles(out, positions, frequencies, scale)
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        rotation: Rotation | None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        kv_heads, head_size = cache.shape[2], cache.shape[3] // BLOCK_TOKENS
        query = self._new(qkv.dtype, len(qkv), qkv.shape[1] // head_size - 2 * kv_heads, head_size)
        self._kernels.rotate_and_store(
            query,
            qkv,
            cache,
            slots,
            *(rotation or (None, 0)),
            *((query_norm.weight, query_norm.eps) if query_norm else (None, 0.0)),
            *((key_norm.weight, key_norm.eps) if key_norm else (None, 0.0)),
        )
        return query

    def attend(
        self,
        query: Tensor,
        cache: Tensor,
        paging: Paging,
        scale: float,
        window: int = 0,
        slopes: Tensor | None = None,
    ) -> Tensor:
        tokens, heads, head_size = query.shape
        rows, table_width = paging.block_tables.shape
        blocks = max(1, rows * cache.shape[2] + tokens * heads // _ATTENTION_TILE)
        splits = min(
            _ATTENTION_BLOCKS * self._multiprocessors // blocks,
            table_width * BLOCK_TOKENS // _ATTENTION_TILE,
            _MOST_SPLITS,
        )
        partials = log_sums = None
        if splits > 1:
            partials = self._new(torch.float32, tokens * heads, splits, head_size)
            log_sums = self._new(torch.float32, tokens * heads, splits)
        out = self._new(query.dtype, tokens, heads * head_size)
        where = (paging.row_starts, paging.block_tables, paging.positions, paging.visible)
        self._kernels.attend(out, partials, log_sums, query, cache, *where, slopes, scale, window)
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = self._new(torch.float32, len(logits))
        self._kernels.log_sum_exp(out, logits)
        return out

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        out = self._new(torch.int32, len(scores), min(k, scores.shape[1]))
        self._kernels.top_k(out, scores)
        return out

    def sample(self, scores: Tensor, draws: Draws) -> Tensor:
        out = self._new(torch.int32, len(scores))
        self._kernels.sample(out, scores, *draws)
        return out

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def _padded(x: Tensor, width: int) -> Tensor:
    return x if x.shape[1] == width else functional.pad(x, (0, width - x.shape[1]))
