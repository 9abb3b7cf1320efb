"""The ops on an NVIDIA GPU: the kernels in csrc/cuda, and cuBLAS for large products.

No op waits for the GPU or reads a tensor's values on the host, so a graph can capture them all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from ftcluster.errors import UserError
from ftcluster.formats import Quantised
from ftcluster.linux import usable_cores
from ftcluster.spec import BLOCK_TOKENS, Activation
from ftops import library
from ftops.cpu import CpuOps
from ftops.cuda_device import Gpu, is_out_of_memory, require_gpu, unusable
from ftops.cuda_experts import NO_TILES, Tiles, on_host, stack_pieces, tile_size
from ftops.cuda_matrix import DensePiece, Epilogue, store_dense
from ftops.cuda_quantised import QuantisedPiece, store_quantised
from ftops.matrix import Dense, Matrix, Piece, Rows
from ftops.ops import (
    NO_NORMS,
    DeltaRule,
    Draws,
    HeadNorms,
    Mixture,
    Norm,
    Ops,
    Paging,
    Rotation,
    Scoring,
)

# The most tokens for which the few-row kernel is used. Each of its blocks reads all of x, which
# beyond this rivals the reading of the weights. Narrower weights would first be expanded.
_FEW_ROWS = {torch.float32: 0, torch.bfloat16: 16, torch.float16: 16, torch.int8: 64}
_FEW_QUANTISED_ROWS = 64

_ATTENTION_TILE = 64  # queries in a block, and keys in its smallest share
_ATTENTION_BLOCKS = 8  # for each multiprocessor: a few waves, so that uneven rows even out
_MOST_SPLITS = 32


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

    def _pack(self, rows: Rows, gated: bool, standardise: bool = True) -> Piece:
        with self._loading():
            bias = None if rows.bias is None else self.constant(rows.bias)
            if isinstance(rows.source, Dense):
                return store_dense(rows.source, bias, gated, self.device, standardise)
            return store_quantised(rows.source, bias, gated, self.device)

    def _pack_for_stack(self, rows: Rows, gated: bool) -> Piece:
        """It waits on the host, so that the GPU never holds a stack twice."""
        return on_host(self._pack(rows, gated, standardise=False))

    def _stack(self, pieces: list[Piece]) -> Piece:
        with self._loading():
            return stack_pieces(pieces, self.device)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        # A matrix carved out of the last plan's KV cache would keep all of that from the next.
        torch.cuda.empty_cache()
        try:
            yield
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

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._new(dtype, *shape)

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
        runs = x.view(-1, len(norm.weight))
        self._kernels.norm(out, runs, norm.weight, norm.bias, residual, norm.eps, norm.rms)
        return out

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        dtype: torch.dtype,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
        *,
        times: Tensor | None = None,
    ) -> Tensor:
        def multiply(piece: Piece, dtype: torch.dtype, epilogue: Epilogue) -> Tensor:
            if isinstance(piece, QuantisedPiece):
                return self._multiply_quantised(x.to(matrix.dtype), piece, dtype, epilogue)
            assert isinstance(piece, DensePiece)
            return self._multiply_dense(x, piece, matrix.dtype, dtype, epilogue)

        first, *others = matrix.pieces
        if others and not matrix.gated:
            parts = [multiply(each, dtype, Epilogue.of(each, activation)) for each in matrix.pieces]
            y = torch.cat(parts, 1)
            return y if residual is None else y.add_(residual, alpha=residual_scale)
        if others:
            times = multiply(others[0], torch.float32, Epilogue.of(others[0]))
        epilogue = Epilogue.of(first, activation, times)
        return multiply(
            first, dtype, epilogue._replace(residual=residual, residual_scale=residual_scale)
        )

    def _multiply_dense(
        self,
        x: Tensor,
        piece: DensePiece,
        model: torch.dtype,
        dtype: torch.dtype,
        epilogue: Epilogue,
    ) -> Tensor:
        weights, scales = piece.data, piece.scales
        if piece.channels:
            epilogue = epilogue._replace(offsets=(x * piece.channels.mean).sum(1))
            x = x * piece.channels.spread
        x = piece.prepare(x, model)
        # The kernels give their results in the type of x, or in float32.
        given = dtype if dtype == x.dtype else torch.float32

        if len(x) <= _FEW_ROWS[weights.dtype]:
            out = self._new(given, len(x), piece.outputs)
            self._kernels.linear(out, x, weights, scales, epilogue, NO_TILES)
            return out.to(dtype)
        if scales is not None:
            weights = self._new(x.dtype, *weights.shape)
            self._kernels.dequantize(weights, piece.data, scales)
        return self._multiply_many(x, weights, piece.outputs, given, epilogue).to(dtype)

    def _multiply_quantised(
        self, x: Tensor, piece: QuantisedPiece, dtype: torch.dtype, epilogue: Epilogue
    ) -> Tensor:
        x = piece.prepare(x)
        if len(x) <= _FEW_QUANTISED_ROWS and x.dtype != torch.float32:
            out = self._new(dtype, len(x), piece.outputs)
            self._kernels.quantised_linear(out, x, piece.planes, epilogue, NO_TILES)
            return out
        return self._multiply_many(x, self._expand(piece, x.dtype), piece.outputs, dtype, epilogue)

    def _expand(self, piece: QuantisedPiece, dtype: torch.dtype) -> Tensor:
        weights = self._new(dtype, len(piece.data), piece.columns)
        self._kernels.expand(weights, None, piece.planes)
        return weights

    def _multiply_many(
        self, x: Tensor, weights: Tensor, outputs: int, dtype: torch.dtype, epilogue: Epilogue
    ) -> Tensor:
        """With cuBLAS."""
        sums = x @ weights.T if dtype == x.dtype else torch.mm(x, weights.T, out_dtype=dtype)
        out = sums if len(weights) == outputs else self._new(dtype, len(x), outputs)
        if out is not sums or not epilogue.is_idle:
            self._kernels.finish_linear(out, sums, epilogue)
        return out

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        weights = stack.pieces[0].data.unflatten(0, (stack.count, -1))
        weights = weights[:, : stack.outputs, : stack.inputs]
        by_head = x.unflatten(1, (stack.count, -1)).transpose(0, 1)
        return torch.bmm(by_head, weights.mT).transpose(0, 1).flatten(1).contiguous()

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        mixture: Mixture,
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
    ) -> Tensor:
        tokens, count = logits.shape
        out = self._new(torch.float32, tokens, mixture.down.outputs)
        if not tokens:
            return out
        chosen = self._new(torch.int32, tokens * mixture.routing.active)
        weights = self._new(torch.float32, tokens, mixture.routing.active)
        self._kernels.route(chosen, weights, logits, *mixture.routing)
        pairs, size = self._new(torch.int32, len(chosen)), tile_size(len(chosen), count)
        tiles = self._new(torch.int32, min(len(pairs), len(pairs) // size + count), 3)
        self._kernels.sort_pairs(pairs, tiles, chosen, count, size)

        def multiply(x: Tensor, piece: Piece, dtype: torch.dtype, epilogue: Epilogue) -> Tensor:
            own = Tiles(tiles, pairs, size, rows=len(piece.data) // count)
            return self._multiply_stack(x, piece, chosen, own, dtype, epilogue)

        (gate, *ups), (down,), working = mixture.up.pieces, mixture.down.pieces, mixture.up.dtype
        x = x.to(working)
        up = multiply(x, ups[0], torch.float32, Epilogue.of(ups[0])) if ups else None
        hidden = multiply(x, gate, working, Epilogue.of(gate, mixture.activation, up))
        results = multiply(hidden, down, working, Epilogue.of(down))
        self._kernels.combine(out, results, weights, residual, residual_scale)
        return out

    def _multiply_stack(
        self,
        x: Tensor,
        piece: Piece,
        chosen: Tensor,
        tiles: Tiles,
        dtype: torch.dtype,
        epilogue: Epilogue,
    ) -> Tensor:
        """A row for each pair. x has one for each token, or for each pair too."""
        out = self._new(dtype, len(chosen), piece.outputs)
        if isinstance(piece, DensePiece):
            x = piece.prepare(x, x.dtype)
            self._kernels.linear(out, x, piece.data, piece.scales, epilogue, tiles)
            return out
        assert isinstance(piece, QuantisedPiece)
        x = piece.prepare(x, chosen)
        if x.dtype == torch.float32:
            self._kernels.linear(out, x, self._expand(piece, x.dtype), None, epilogue, tiles)
        else:
            self._kernels.quantised_linear(out, x, piece.planes, epilogue, tiles)
        return out

    def angles(
        self, positions: Tensor, tables: Tensor, frequencies: Tensor, scale: float
    ) -> Tensor:
        out = self._new(torch.float32, len(positions), 2, frequencies.shape[1])
        self._kernels.angles(out, positions, tables, frequencies, scale)
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor | None,
        rotation: Rotation | None,
        norms: HeadNorms = NO_NORMS,
    ) -> Tensor:
        _, kinds, kv_heads, page = cache.shape
        head_size, stored = page // BLOCK_TOKENS, 0 if slots is None else kinds * kv_heads
        query = self._new(qkv.dtype, len(qkv), qkv.shape[1] // head_size - stored, head_size)
        turning = rotation or (None, 0)
        self._kernels.rotate_and_store(query, qkv, cache, slots, *turning, *norms.flat())
        return query

    def attend(
        self, query: Tensor, cache: Tensor, paging: Paging, scoring: Scoring, value_size: int = 0
    ) -> Tensor:
        tokens, heads, head_size = query.shape
        value_size = value_size or head_size
        rows, table_width = paging.block_tables.shape
        blocks = max(1, rows * cache.shape[2] + tokens * heads // _ATTENTION_TILE)
        splits = min(
            _ATTENTION_BLOCKS * self._multiprocessors // blocks,
            table_width * BLOCK_TOKENS // _ATTENTION_TILE,
            _MOST_SPLITS,
        )
        partials = log_sums = None
        if splits > 1:
            partials = self._new(torch.float32, tokens * heads, splits, value_size)
            log_sums = self._new(torch.float32, tokens * heads, splits)
        out = self._new(query.dtype, tokens, heads * value_size)
        where = (paging.row_starts, paging.block_tables, paging.positions, paging.visible)
        self._kernels.attend(out, partials, log_sums, query, cache, *where, *scoring)
        return out

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, states: Tensor, paging: Paging, rule: DeltaRule
    ) -> Tensor:
        where = states, paging.row_starts, paging.positions, paging.states
        mixed = self._new(torch.float32, *qkv.shape)
        self._kernels.convolve(mixed, qkv, *where, rule.taps)
        out = self._new(torch.float32, len(qkv), rule.values)
        self._kernels.delta_rule(out, mixed, gates, *where, *rule[1:])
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
