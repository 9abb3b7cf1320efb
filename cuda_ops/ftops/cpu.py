"""The CPU back end. Its kernels are in csrc/cpu, and docs/kernels.md explains them."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from ftcluster.errors import UserError
from ftcluster.formats import Quantised, Scheme
from ftcluster.spec import BLOCK_TOKENS, Activation
from ftops import library
from ftops.matrix import Dense, Matrix, Piece, Rows, host_planes
from ftops.ops import (
    NO_NORMS,
    DeltaRule,
    Draws,
    Examples,
    HeadNorms,
    Mixture,
    Norm,
    Ops,
    Paging,
    Rotation,
    Scoring,
)
from ftops.tape import Tape

INSTRUCTION_SETS = ("avx512", "avx512vnni", "avx2", "neon", "portable")

_LINE_BYTES = 64


def supported_instruction_sets() -> list[str]:
    """Those that this CPU can run, best first."""
    return [str(name) for name in library.load("portable").instruction_sets()]


def _choose(isa: str | None) -> str:
    supported = supported_instruction_sets()
    name = isa or os.environ.get("FT_KERNELS") or supported[0]
    if name not in supported:
        problem = "this CPU cannot run" if name in INSTRUCTION_SETS else "there are no"
        raise UserError(
            f"{problem} {name!r} kernels: unset FT_KERNELS, or set it to {' or '.join(supported)}"
        )
    return name


def _readable(weight: Tensor) -> Tensor:
    """In one of the dtypes that the kernels read."""
    is_narrow = weight.dtype in (torch.bfloat16, torch.float16)
    return (weight if is_narrow else weight.float()).contiguous()


class CpuOps(Ops):
    """A result's bits depend on the instruction set, but never on the threads or the batch.

    `cores` are cores that this worker has alone. A thread that calls an op is pinned to the first
    of them from then on, and so are the threads that it goes on to start.
    """

    device = torch.device("cpu")

    def __init__(
        self, threads: int, cores: Sequence[int] | None = None, isa: str | None = None
    ) -> None:
        self.name = _choose(isa)
        self._library = library.load(self.name)
        self._kernels = dict(self._library.start(threads, list(cores or ())))
        self._empty: Callable[..., Tensor] = torch.empty
        self._constants: WeakSet[UntypedStorage] = WeakSet()

    @contextmanager
    def recording(self, inputs: Sequence[Tensor]) -> Iterator[Tape]:
        """Note every kernel call. An op does nothing else but allocate, so that is all its work."""
        tape, plain = Tape(inputs, self._constants, self._library.chain), self._kernels
        self._kernels = {name: tape.noting(each, kernel=True) for name, each in plain.items()}
        self._empty = tape.empty
        try:
            yield tape
        finally:
            self._kernels, self._empty = plain, torch.empty

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def constant(self, values: Tensor) -> Tensor:
        return self._declared(super().constant(values))

    def _pack(self, rows: Rows, gated: bool) -> Piece:
        source, (outputs, inputs) = rows.source, rows.source.shape
        if isinstance(source, Dense):
            data = self._kernels["pack"](_readable(source.values), gated, source.held_as)
        else:
            order = None if source.order is None else torch.from_numpy(source.order)
            scheme, planes = source.scheme.model_dump(), host_planes(source)
            data = self._kernels["pack_quantised"](scheme, *planes, order, inputs, gated)
        packed = self._declared(torch.from_dlpack(data))
        bias = None if rows.bias is None else self.constant(rows.bias)
        return Piece(packed, outputs // 2 if gated else outputs, gated, bias)

    def _stack(self, pieces: list[Piece]) -> Piece:
        """Pages take up memory only once they are written, so nothing is held twice."""
        biases = [piece.bias for piece in pieces if piece.bias is not None]
        pitch = max(len(piece.data) for piece in pieces)
        pitch += -pitch % _LINE_BYTES
        memory = torch.from_dlpack(self._library.allocate(len(pieces) * pitch, True))
        data, first = self._declared(memory).view(len(pieces), pitch), pieces[0]
        for index in range(len(data)):
            self._kernels["place"](pieces.pop(0).data, index, data)
        return replace(
            first, data=data, bias=self.constant(torch.stack(biases)) if biases else None
        )

    def round_to(self, scheme: Scheme, weight: Tensor) -> Quantised:
        rows, inputs = weight.shape
        blocks, groups = math.ceil(inputs / scheme.block), math.ceil(inputs / scheme.group)
        codes = torch.empty(rows, inputs, dtype=torch.uint8)
        scales, minimums = torch.empty(2, rows, blocks, dtype=torch.bfloat16)
        factors = torch.empty(rows, groups, dtype=torch.int8)
        offsets = torch.empty(rows, groups, dtype=torch.uint8)
        self._kernels["round_to_codes"](
            _readable(weight), scheme.bits, codes, scales, minimums, factors, offsets
        )
        planes = codes, scales.float(), minimums.float(), factors, offsets
        return Quantised(scheme, inputs, *(plane.numpy() for plane in planes))

    def cache_interleave(self, dtype: torch.dtype) -> int:
        return 2 if (self.name, dtype) == ("avx512", torch.bfloat16) else 1  # see cache.h

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # In small pages, so that the cache takes up only as much memory as has been used.
        memory = self._library.allocate(math.prod(shape) * dtype.itemsize, False)
        return self._declared(torch.from_dlpack(memory)).view(dtype).view(shape)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        (piece,) = table.pieces
        out = self._empty(ids.shape[0], table.inputs)
        self._kernels["embed"](piece.data, ids, out)
        return out

    def norm(
        self, x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None
    ) -> Tensor:
        out = self._empty(*x.shape)
        self._kernels["norm"](x, *norm, residual, out)
        return out

    def scale_rows(self, x: Tensor, factors: Tensor) -> Tensor:
        out = self._empty(*x.shape)
        self._kernels["scale_rows"](x, factors, out)
        return out

    def concatenate(self, left: Tensor, right: Tensor, parts: int = 1) -> Tensor:
        out = self._empty(left.shape[0], left.shape[1] + right.shape[1])
        self._kernels["concatenate"](left, right, parts, out)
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
        out = self._empty(x.shape[0], matrix.outputs)
        linear, pieces, up, first = self._kernels["linear"], matrix.pieces, times, 0
        if matrix.gated and len(pieces) == 2:
            up = self._empty(*out.shape)
            linear(x, pieces[1].data, pieces[1].bias, None, None, None, 0.0, 0, up)
            pieces = pieces[:1]
        for piece in pieces:
            linear(x, piece.data, piece.bias, activation, up, residual, residual_scale, first, out)
            first += piece.outputs
        return out

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        out = self._empty(x.shape[0], stack.count * stack.outputs)
        self._kernels["linear_by_head"](x, stack.pieces[0].data, out)
        return out

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        mixture: Mixture,
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
    ) -> Tensor:
        out = self._empty(x.shape[0], mixture.down.outputs)
        gate, *ups = ((piece.data, piece.bias) for piece in mixture.up.pieces)
        (down,) = mixture.down.pieces
        stacks = *gate, *(ups[0] if ups else (None, None)), down.data, down.bias
        self._kernels["experts"](
            x, logits, *mixture.routing, *stacks, mixture.activation, residual, residual_scale, out
        )
        return out

    def angles(
        self, positions: Tensor, tables: Tensor, frequencies: Tensor, scale: float
    ) -> Tensor:
        out = self._empty(positions.shape[0], 2, frequencies.shape[1])
        self._kernels["angles"](positions, tables, frequencies, scale, out)
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor | None,
        rotation: Rotation | None,
        norms: HeadNorms = NO_NORMS,
    ) -> Tensor:
        tokens, width = qkv.shape
        _, kinds, kv_heads, page = cache.shape
        head_size, stored = page // BLOCK_TOKENS, 0 if slots is None else kinds * kv_heads
        out = self._empty(tokens, width // head_size - stored, head_size)
        turning = rotation or (None, 0)
        self._kernels["rotate_and_store"](qkv, cache, slots, *turning, *norms.flat(), out)
        return out

    def attend(
        self, query: Tensor, cache: Tensor, paging: Paging, scoring: Scoring, value_size: int = 0
    ) -> Tensor:
        tokens, heads, head_size = query.shape
        out = self._empty(tokens, heads * (value_size or head_size))
        where = paging.row_starts, paging.block_tables, paging.positions, paging.visible
        self._kernels["attend"](query, cache, *where, *scoring, out)
        return out

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, states: Tensor, paging: Paging, rule: DeltaRule
    ) -> Tensor:
        out = self._empty(qkv.shape[0], rule.values)
        where = paging.row_starts, paging.positions, paging.states
        self._kernels["delta_rule"](qkv, gates, states, *where, *rule, out)
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = self._empty(logits.shape[0])
        self._kernels["log_sum_exp"](logits, out)
        return out

    def logprobs(self, logits: Tensor, ids: Tensor) -> Tensor:
        out = torch.empty(ids.shape)
        self._kernels["logprobs"](logits, ids, out)
        return out

    def recall(self, scores: Tensor, query: Tensor, priors: Tensor, examples: Examples) -> Tensor:
        out = torch.empty(scores.shape)
        self._kernels["recall"](scores, query, priors, *examples, out)
        return out

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        out = torch.empty(scores.shape[0], min(k, scores.shape[1]), dtype=torch.int32)
        self._kernels["top_k"](scores, out)
        return out

    def sample(self, scores: Tensor, draws: Draws) -> Tensor:
        out = torch.empty(scores.shape[0], dtype=torch.int32)
        self._kernels["sample"](scores, *draws, out)
        return out

    def _declared(self, tensor: Tensor) -> Tensor:
        """Let tapes take the tensor, and any view of it, for a constant."""
        self._constants.add(tensor.untyped_storage())
        return tensor
