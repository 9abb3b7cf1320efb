"""The ops on an NVIDIA GPU: the kernels in csrc/cuda, and cuBLAS for large products.

No op waits for the GPU or reads a tensor's values on the host, so a graph can capture them all.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ftcluster.errors import UserError
from ftcluster.spec import BLOCK_TOKENS, Activation
from ftops import library
from ftops.cuda_device import Gpu, is_out_of_memory, require_gpu, unusable
from ftops.cuda_matrix import CudaMatrix, store
from ftops.ops import Draws, Matrix, Norm, Ops, Paging, Rotation, Source

_ACTIVATIONS: tuple[Activation | None, ...] = (None, "gelu", "gelu_tanh", "relu", "silu")

# The most tokens for which the few-row kernel is used. Each of its blocks reads all of x, which
# beyond this rivals the reading of the weights. int8 weights would first be expanded for cuBLAS.
_FEW_ROWS = {torch.float32: 0, torch.bfloat16: 16, torch.float16: 16, torch.int8: 64}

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

    def _pack(self, source: Source, bias: Tensor | None, dtype: torch.dtype, gated: bool) -> Matrix:
        # A matrix carved out of the last plan's KV cache would keep all of that from the next.
        torch.cuda.empty_cache()
        try:
            return store(
                source.values, bias, dtype, self.device, gated, source.held_as == torch.int8
            )
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"GPU {self.gpu.index} ran out of memory for its weights: stop other programs on "
                "it, give the worker a lower --memory, add a worker, or set quantization: int8"
            ) from None

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        return self._new(dtype, blocks, 2, kv_heads, BLOCK_TOKENS * head_size)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        assert isinstance(table, CudaMatrix)
        out = self._new(torch.float32, len(ids), table.inputs)
        self._kernels.embed(out, table.data, table.scales, ids)
        return table.channels.mean.addcmul(out, table.channels.spread) if table.channels else out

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
        assert isinstance(matrix, CudaMatrix)
        weights, scales, tokens = matrix.data, matrix.scales, len(x)
        offsets = None
        if matrix.channels:
            x, offsets = x * matrix.channels.spread, (x * matrix.channels.mean).sum(1)
        # int8 weights meet x on the tensor cores, which take no float32.
        narrowed = scales is not None and matrix.dtype == torch.float32
        x = x.to(torch.bfloat16 if narrowed else matrix.dtype)
        if padding := weights.shape[1] - matrix.inputs:
            x = functional.pad(x, (0, padding))
        code = _ACTIVATIONS.index(activation)
        epilogue = (offsets, matrix.bias, residual, residual_scale, code, matrix.gated)

        if tokens <= _FEW_ROWS[weights.dtype]:
            out = self._new(dtype, tokens, matrix.outputs)
            self._kernels.linear(out, x, weights, scales, *epilogue)
            return out

        if scales is not None:
            weights = self._new(x.dtype, *weights.shape)
            self._kernels.dequantize(weights, matrix.data, scales)
        sums = x @ weights.T if dtype == x.dtype else torch.mm(x, weights.T, out_dtype=dtype)
        out = sums if len(weights) == matrix.outputs else self._new(dtype, tokens, matrix.outputs)
        terms = (offsets, matrix.bias, residual)
        if out is not sums or activation or any(term is not None for term in terms):
            self._kernels.finish_linear(out, sums, *epilogue)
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
