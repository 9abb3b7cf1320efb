"""The ops on an NVIDIA GPU: the kernels in csrc/cuda, and cuBLAS for large products.

No op waits for the GPU or reads a tensor's values on the host, so a graph can capture them all.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ftcluster.errors import UserError
from ftcluster.formats import Quantised, Scheme
from ftcluster.linux import usable_threads
from ftcluster.spec import BLOCK_TOKENS, Activation
from ftops import library
from ftops.cpu import CpuOps
from ftops.cuda_attention import PagedAttention
from ftops.cuda_device import Gpu, is_out_of_memory, require_gpu, unusable
from ftops.cuda_experts import on_host, stack_pieces
from ftops.cuda_matrix import DensePiece, Epilogue, store_dense
from ftops.cuda_mixture import Experts
from ftops.cuda_products import Product, size_of
from ftops.cuda_prompts import Prompts
from ftops.cuda_quantised import GpuPiece, QuantisedPiece, store_quantised
from ftops.cuda_timing import ChoiceFile, GpuStopwatch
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

log = logging.getLogger(__name__)

_TUNING_S = 4.0  # for each plan. What is left over is timed for the next one.


class CudaOps(Ops):
    """With a `cache_dir` to keep the choices in, `warm_up` times the kernels."""

    def __init__(self, index: int, cache_dir: Path | None = None) -> None:
        require_gpu(index)
        self._kernels = library.load("cuda")
        card = torch.cuda.get_device_properties(index)
        self.name = f"sm_{card.major}{card.minor}"
        self._card = f"{card.name}, {card.multi_processor_count} multiprocessors"
        self._cache_dir = cache_dir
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

    def warm_up(self, step: Callable[[], object]) -> None:
        if self._cache_dir is None:
            step()
            return
        file, choices = ChoiceFile(self._cache_dir, self._identity), self.tuner.choices
        choices |= file.read()
        with self.tuner.timing(GpuStopwatch(self.device), _TUNING_S) as timing:
            step()
        tried, seconds = len(timing.tried), _TUNING_S - timing.seconds_left
        del timing  # and with it the stopwatch's buffer
        if tried:
            log.info("timed the kernels for %d shapes in %.1f s: see %s", tried, seconds, file.path)
            file.write(file.read() | choices)
            # torch then holds what the step needs and no more, which decides the KV capacity.
            self.gpu.release_memory()
            step()

    @cached_property
    def _identity(self) -> dict[str, str]:
        return {
            "card": self._card,
            "kernels": hashlib.sha256(library.find("cuda").read_bytes()).hexdigest(),
            "torch": torch.__version__,
            "wrong": " ".join(sorted(self.tuner.wrong)),
        }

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

    def round_to(self, scheme: Scheme, weight: Tensor) -> Quantised:
        return self._host.round_to(scheme, weight)

    @cached_property
    def _host(self) -> CpuOps:
        return CpuOps(usable_threads())

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._new(dtype, *shape)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        (piece,) = table.pieces
        if isinstance(piece, QuantisedPiece):
            out = self._new(torch.float32, len(ids), piece.columns)
            self._kernels.expand(out, ids, piece.panels)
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
                return self._multiply(piece.prepare(x.to(matrix.dtype)), piece, dtype, epilogue)
            assert isinstance(piece, DensePiece)
            scaled = x
            if piece.channels:
                epilogue = epilogue._replace(offsets=(x * piece.channels.mean).sum(1))
                scaled = x * piece.channels.spread
            return self._multiply(piece.prepare(scaled, matrix.dtype), piece, dtype, epilogue)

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

    def _multiply(
        self, x: Tensor, piece: GpuPiece, dtype: torch.dtype, epilogue: Epilogue
    ) -> Tensor:
        given = dtype if dtype == x.dtype else torch.float32
        product = Product(self._kernels, piece, x, given, epilogue)
        return product.run(self.tuner.choose(product, size_of(len(x)))).to(dtype)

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
        if not len(x):
            return self._new(torch.float32, 0, mixture.down.outputs)
        operands = mixture, x.to(mixture.up.dtype), logits, residual, residual_scale
        experts = Experts(self._kernels, self.tuner.wrong, *operands)
        return experts.run(self.tuner.choose(experts, size_of(len(x))))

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
        value_size = value_size or query.shape[2]
        step = PagedAttention(self._kernels, query, cache, paging, scoring, value_size)
        return Prompts(self.tuner, step).attend()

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
