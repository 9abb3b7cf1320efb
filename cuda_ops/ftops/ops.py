"""The face of the ops. The reference, the CPU kernels and the CUDA kernels all implement it.

Tensors are contiguous and on the back end's device. Indices are int32. The residual stream,
logits, biases and norm weights are float32; the tensors between them have the working dtype.
T is the number of tokens in a step, R its rows, and S the positions that it samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ftcluster.formats import Quantised
from ftcluster.spec import Activation
from ftops.matrix import Matrix, Piece, Source, stacked


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    rms: bool  # RMSNorm, or else LayerNorm


class Rotation(NamedTuple):
    angles: Tensor  # from Ops.angles
    stride: int  # see ftcluster.spec.Rotary


class Paging(NamedTuple):
    """Where a step's tokens stand in their sequences and in the KV cache."""

    row_starts: Tensor  # [R + 1]: row r holds tokens row_starts[r] to row_starts[r + 1] - 1
    block_tables: Tensor  # [R, blocks of the longest row], padded with 0
    positions: Tensor  # [T], consecutive within a row
    visible: Tensor  # [T]: a token sees the keys before this position, usually its own + 1
    slots: Tensor  # [T]: block * BLOCK_TOKENS + offset, where the token's K and V go


class Draws(NamedTuple):
    """Sampling settings, one entry for each row of scores."""

    temperature: Tensor  # float32; 0 takes the highest score, and the lowest id among equals
    top_k: Tensor  # int32; 0 is no limit
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    keys: Tensor  # int32 [S, 2]: 64 random bits


class Ops(ABC):
    name: str  # the kernels in use, such as "avx512"
    device: torch.device

    @abstractmethod
    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the tensors inside a layer of a model whose weights are `dtype`."""

    def constant(self, values: Tensor) -> Tensor:
        """A float32 copy on the device, which never changes. Only such a tensor may be taped."""
        return values.to(self.device, torch.float32, copy=True)

    def pack(
        self,
        sources: Sequence[Source],
        bias: Tensor | None,
        dtype: torch.dtype,
        *,
        gated: bool = False,
    ) -> Matrix:
        """Stack the sources' rows into one matrix on the device, for a model of `dtype`.

        The first half of a gated matrix's rows are the gate's. It has one source or two.
        """
        joined = list(stacked(sources))
        sizes = [source.shape[0] for source in joined]
        biases = [None] * len(sizes) if bias is None else map(self.constant, bias.split(sizes))
        pieces = tuple(
            self._pack(source, own_bias, gated and len(joined) == 1)
            for source, own_bias in zip(joined, biases, strict=True)
        )
        outputs = sum(sizes) // 2 if gated else sum(sizes)
        return Matrix(pieces, outputs, sources[0].shape[1], dtype, gated)

    @abstractmethod
    def _pack(self, source: Source, bias: Tensor | None, gated: bool) -> Piece: ...

    @abstractmethod
    def round_to_int4(self, weight: Tensor) -> Quantised:
        """A host matrix of any float dtype, in the scheme INT4."""

    @abstractmethod
    def new_cache(self, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        """One layer's KV cache, [blocks, 2, kv_heads, BLOCK_TOKENS * head_size].

        The order within the last axis is the back end's own. Slots that a sequence has not
        written may hold anything, NaN included, and must not touch its results.
        """

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """Rows of a packed matrix, as float32 [T, inputs], so that a tied head is stored once."""

    @abstractmethod
    def norm(
        self, x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None
    ) -> Tensor:
        """norm(x) + residual, as `dtype`. x is float32 [T, hidden]."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        dtype: torch.dtype,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
    ) -> Tensor:
        """activation(x Wᵀ + b) + residual_scale * residual, as `dtype`, summed in float32.

        A gated matrix gives activation(gate) * up. x is float32 or of the working dtype, and
        may be rounded to the matrix's precision first.
        """

    @abstractmethod
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """scale * (cos, sin) of position * frequency, as float32 [T, 2, pairs].

        positions is [T, streams]. The pairs are divided evenly, in order, among the streams.
        """

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        rotation: Rotation | None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        """Normalise and rotate each head of Q and K, write K and V to the cache, and return Q.

        qkv is [T, (heads + 2 * kv_heads) * head_size], and Q is [T, heads, head_size].
        The two norms are RMSNorms without bias.
        """

    @abstractmethod
    def attend(
        self,
        query: Tensor,
        cache: Tensor,
        paging: Paging,
        scale: float,
        window: int = 0,
        slopes: Tensor | None = None,
    ) -> Tensor:
        """softmax(scale * q·k + slope * (key position - own position)) v, [T, heads * head_size].

        A window of w hides all keys but the token's own and the w - 1 before it.
        """

    @abstractmethod
    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """[S, vocabulary] to [S]."""

    @abstractmethod
    def top_k(self, scores: Tensor, k: int) -> Tensor:
        """The ids [S, k] of the k highest scores, best first, and the lower id among equals."""

    @abstractmethod
    def sample(self, scores: Tensor, draws: Draws) -> Tensor:
        """One id for each row of scores, which may hold -inf. The id is valid even if NaN is there.

        Temperature, top-k, top-p and min-p apply in that order, and each keeps the tokens that
        tie with its last one. The draw is the highest score / temperature + Gumbel noise, where
        the noise is a function of the row's key and the token id: see `reference.gumbel_noise`.
        """
