"""The face of the ops. The reference, the CPU kernels and the CUDA kernels all implement it.

Tensors are contiguous and on the back end's device. Indices are int32. The residual stream,
logits, biases and norm weights are float32; the tensors between them have the working dtype.
T is the number of tokens in a step, R its rows, and S the positions that it samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ftcluster.errors import UserError
from ftcluster.formats import Quantised, Scheme
from ftcluster.spec import BLOCK_TOKENS, Activation
from ftops.matrix import Matrix, Piece, Rows, joined
from ftops.tuning import Tuner

CHUNK_TOKENS = 128  # the fewest in a Chunk


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    rms: bool  # RMSNorm, or else LayerNorm


class HeadNorms(NamedTuple):
    """RMSNorms without bias."""

    query: Norm | None = None
    key: Norm | None = None
    value: Norm | None = None

    def flat(self) -> list[Tensor | float | None]:
        """Each one's weight and eps, as the kernels take them."""
        return [x for norm in self for x in ((norm.weight, norm.eps) if norm else (None, 0.0))]


NO_NORMS = HeadNorms()


class Rotation(NamedTuple):
    angles: Tensor  # from Ops.angles
    stride: int  # see ftcluster.spec.Rotary


class Chunk(NamedTuple):
    """A row of many tokens under a causal mask, as the host knows it."""

    row: int
    first: int  # its first token's number in the step
    start: int  # that token's position
    end: int

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Paging(NamedTuple):
    """Where a step's tokens stand in their sequences and in the KV cache."""

    row_starts: Tensor  # [R + 1]: row r holds tokens row_starts[r] to row_starts[r + 1] - 1
    block_tables: Tensor  # [R, blocks of the longest row], padded with 0
    positions: Tensor  # [T], consecutive within a row
    visible: Tensor  # [T]: a token sees the keys before this position, usually its own + 1
    slots: Tensor  # [T]: block * BLOCK_TOKENS + offset, where the token's K and V go
    states: Tensor  # [R]: the slot of each row's recurrent state
    chunks: Sequence[Chunk] = ()  # rows that a back end may treat apart. Any may be left out.

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[:-1]


def chunks_of(rows: Iterable[tuple[int, int, int]]) -> list[Chunk]:
    """A row is its start, its end, and the span of first positions that all see each other."""
    chunks, first = [], 0
    for row, (start, end, span) in enumerate(rows):
        if end - start >= CHUNK_TOKENS and span <= start + 1:
            chunks.append(Chunk(row, first, start, end))
        first += end - start
    return chunks


class Scoring(NamedTuple):
    """score = scale * (1 + growth * ln(1 + position // period)) * q·k + slope * distance

    The distance is the key's position less the query's.
    """

    scale: float
    window: int = 0  # hides all keys but the token's own and the window - 1 before it
    slopes: Tensor | None = None  # [heads]
    sinks: Tensor | None = None  # [heads]: one more score in the softmax, whose value is zero
    growth: float = 0.0
    period: int = 1


class DeltaRule(NamedTuple):
    """The constants of a recurrent layer. Head h has key head (first + h) // group % key_heads."""

    taps: Tensor  # [width, channels] of the convolution, for the oldest token first
    rates: Tensor  # [heads], which are negative
    biases: Tensor  # [heads]
    key_heads: int
    key_size: int
    group: int
    first: int

    @property
    def values(self) -> int:
        """Of all the heads."""
        return self.taps.shape[1] - 2 * self.key_heads * self.key_size


class Routing(NamedTuple):
    """A token takes the `active` experts with the highest score + bias, the lower among equals.

    Only `kept_groups` of the groups count, those whose two best have the highest sum. An expert's
    weight is its score, perhaps divided by the sum of those chosen, times its scale.
    """

    active: int
    sigmoid: bool  # a score is the sigmoid of a logit, or else the softmax
    renormalise: bool
    groups: int
    kept_groups: int
    bias: Tensor | None
    scales: Tensor


class Mixture(NamedTuple):
    routing: Routing
    up: Matrix  # a gated stack
    down: Matrix
    activation: Activation


class Draws(NamedTuple):
    """Sampling settings, one entry for each row of scores."""

    temperature: Tensor  # float32; 0 takes the highest score, and the lowest id among equals
    top_k: Tensor  # int32; 0 is no limit
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    keys: Tensor  # int32 [S, 2]: 64 random bits


class Examples(NamedTuple):
    """Pairs of a key and a value, and how `recall` weighs them. All tensors are float32."""

    keys: Tensor  # [N, width]
    values: Tensor  # [N, vocabulary]
    floor: float  # taken from each weight, so that most values need not be read
    gain: float


class Ops(ABC):
    name: str  # the kernels in use, such as "avx512"
    device: torch.device

    @cached_property
    def tuner(self) -> Tuner:
        """Chooses wherever this back end has several kernels for an op."""
        return Tuner()

    def warm_up(self, step: Callable[[], object]) -> None:
        """Run a plan's largest step. A back end may time its kernels on the shapes in it."""
        step()

    @abstractmethod
    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the tensors inside a layer of a model whose weights are `dtype`."""

    def constant(self, values: Tensor) -> Tensor:
        """A float32 copy on the device, which never changes. Only such a tensor may be taped."""
        return values.to(self.device, torch.float32, copy=True)

    def pack(self, parts: Sequence[Rows], dtype: torch.dtype, *, gated: bool = False) -> Matrix:
        """Join the parts' rows into one matrix on the device, for a model of `dtype`.

        The first half of a gated matrix's rows are the gate's. It has one part or two.
        """
        return _matrix(parts, dtype, gated, self._pack)

    def pack_stack(
        self, matrices: Iterable[Sequence[Rows]], dtype: torch.dtype, *, gated: bool = False
    ) -> Matrix:
        """The same for a stack. It takes one matrix at a time, so they need not all be read."""
        columns: list[list[Piece]] = []
        for parts in matrices:
            matrix = _matrix(parts, dtype, gated, self._pack_for_stack)
            columns = columns or [[] for _ in matrix.pieces]
            if len(columns) != len(matrix.pieces):
                raise UserError("a layer's experts order their inputs in ways that cannot be mixed")
            for column, piece in zip(columns, matrix.pieces, strict=True):
                column.append(piece)
        count = len(columns[0])
        return replace(matrix, pieces=tuple(map(self._stack, columns)), count=count)

    @abstractmethod
    def _pack(self, rows: Rows, gated: bool) -> Piece: ...

    def _pack_for_stack(self, rows: Rows, gated: bool) -> Piece:
        return self._pack(rows, gated)

    @abstractmethod
    def _stack(self, pieces: list[Piece]) -> Piece:
        """It may empty the list, so that each piece is freed as soon as it is copied."""

    @abstractmethod
    def round_to(self, scheme: Scheme, weight: Tensor) -> Quantised:
        """A host matrix of any float dtype, in a scheme of ftcluster.formats.ROUNDED."""

    def new_cache(
        self, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype, kinds: int = 2
    ) -> Tensor:
        """One layer's KV cache, [blocks, kinds, kv_heads, BLOCK_TOKENS * head_size].

        The kinds are keys and values, or for latents only keys. The order within the last axis is
        as `cache_interleave` says. Slots that a sequence has not written may hold anything, NaN
        included, and must not touch its results.
        """
        return self._reserve((blocks, kinds, kv_heads, BLOCK_TOKENS * head_size), dtype)

    def cache_interleave(self, dtype: torch.dtype) -> int:
        """The order within a head's block, which another back end must know to take it over.

        With 0, keys and values are [token][channel]. With any other n, keys are
        [channel / n][token][n], and values [token / n][channel][n].
        """
        return 0

    def new_states(self, slots: int, size: int) -> Tensor:
        """One recurrent layer's states. They too may hold anything, in the back end's own order."""
        return self._reserve((slots, size), torch.float32)

    @abstractmethod
    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """Rows of a packed matrix, as float32 [T, inputs], so that a tied head is stored once."""

    @abstractmethod
    def norm(
        self, x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None
    ) -> Tensor:
        """norm(x) + residual, as `dtype`. x is float32, and each row one or more norms wide."""

    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        """The factors are float32: [T, 1], or [1] for all rows."""
        return (x * factors).to(x.dtype)

    def concatenate(self, left: Tensor, right: Tensor, parts: int = 1) -> Tensor:
        """Cut the rows of both into so many parts, and let those take turns."""
        both = [x.unflatten(1, (parts, -1)) for x in (left, right)]
        return torch.cat(both, dim=2).flatten(1)

    @abstractmethod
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
        """activation(x Wᵀ + b) + residual_scale * residual, as `dtype`, summed in float32.

        A gated matrix gives activation(gate) * up. Another of one piece may be given its up, as
        `times`. x is float32 or of the working dtype, and may be rounded to the matrix's precision.
        """

    @abstractmethod
    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        """Part h of each row of x times matrix h of a stack of floats, in the working dtype."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        mixture: Mixture,
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
    ) -> Tensor:
        """Σ weight * down(activation(gate(x)) * up(x)) + residual_scale * residual, as float32.

        The sum is over the experts that the float32 logits [T, experts] choose for each token.
        """

    @abstractmethod
    def angles(
        self, positions: Tensor, tables: Tensor, frequencies: Tensor, scale: float
    ) -> Tensor:
        """scale * (cos, sin) of position * frequency, as float32 [T, 2, pairs].

        positions is [T, streams]. The pairs are divided evenly, in order, among the streams.
        `tables` has each token's row of the frequencies.
        """

    @abstractmethod
    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor | None,
        rotation: Rotation | None,
        norms: HeadNorms = NO_NORMS,
    ) -> Tensor:
        """Normalise each head, rotate those of Q and K, write K and V to the cache, and return Q.

        qkv is [T, (heads + kinds * kv_heads) * head_size], and Q is [T, heads, head_size].
        Without slots, qkv has only Q.
        """

    @abstractmethod
    def attend(
        self, query: Tensor, cache: Tensor, paging: Paging, scoring: Scoring, value_size: int = 0
    ) -> Tensor:
        """softmax(scores) v, as [T, heads * the size of a value].

        In a cache of only keys, the values are their last `value_size` channels.
        """

    @abstractmethod
    def delta_rule(
        self, qkv: Tensor, gates: Tensor, states: Tensor, paging: Paging, rule: DeltaRule
    ) -> Tensor:
        """Gated DeltaNet's recurrence, [T, heads * value size]. All tensors are float32.

        qkv is [T, channels], and gates is each head's b and then its a. For each token and head:

            q, k, v = silu(convolution(qkv)), with q and k scaled to lengths of 1 / √key_size and 1
            S = exp(rate * softplus(a + bias)) * S
            S = S + sigmoid(b) * k (v - Sᵀk)ᵀ, and the result is Sᵀq

        A row goes on from the state in its slot, or at position 0 from zeros.
        """

    @abstractmethod
    def log_sum_exp(self, logits: Tensor) -> Tensor:
        """[S, vocabulary] to [S]. It is not finite for a row that holds NaN or +inf."""

    def logprobs(self, logits: Tensor, ids: Tensor) -> Tensor:
        """The log-softmax of each row of logits at that row's ids, which are [S] or [S, k]."""
        by_row = ids[:, None] if ids.dim() == 1 else ids
        picked = logits.gather(1, by_row.long()) - self.log_sum_exp(logits)[:, None]
        return picked.view(ids.shape)

    def recall(self, scores: Tensor, query: Tensor, priors: Tensor, examples: Examples) -> Tensor:
        """Add the values of the examples that are nearest to each query, to its row of scores:

        scores + gain * relu(softmax(priors + query keysᵀ) - floor) values
        """
        keys, values, floor, gain = examples
        weights = torch.addmm(priors, query, keys.T).softmax(1)
        return torch.addmm(scores, (weights - floor).relu(), values, alpha=gain)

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


def _matrix(
    parts: Sequence[Rows], dtype: torch.dtype, gated: bool, pack: Callable[[Rows, bool], Piece]
) -> Matrix:
    runs = list(joined(parts))
    pieces = tuple(pack(run, gated and len(runs) == 1) for run in runs)
    rows = sum(run.source.shape[0] for run in runs)
    return Matrix(pieces, rows // 2 if gated else rows, parts[0].source.shape[1], dtype, gated)
