"""Every op in plain torch. This defines what the kernels compute; it never serves requests."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ftcluster.formats import Quantised
from ftcluster.spec import BLOCK_TOKENS, Activation
from ftops.cpu import CpuOps
from ftops.matrix import Matrix, Piece, Source
from ftops.ops import Draws, Norm, Ops, Paging, Rotation

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


def gumbel_noise(keys: Tensor, vocabulary: int) -> Tensor:
    """[S, vocabulary] standard Gumbel variates, each a hash of its row's key and its token id."""

    def mix(h: Tensor) -> Tensor:  # MurmurHash3's 32-bit finaliser
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            h = h & 0xFFFFFFFF
            h = (h ^ (h >> shift)) * multiplier
        return h

    keys = keys.long()
    bits = mix(mix(torch.arange(vocabulary) ^ keys[:, :1]) + keys[:, 1:])
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))


def dequantise(source: Quantised) -> Tensor:
    """The float32 matrix that a Quantised stands for."""
    scheme, codes = source.scheme, torch.from_numpy(source.codes)
    if scheme.is_float:
        values = codes.view(torch.float8_e4m3fn).float()
    elif scheme.table:
        values = torch.tensor(scheme.table)[codes.long()].float()
    else:
        values = codes.float() - scheme.zero

    def spread(plane: NDArray[Any] | None, step: int) -> Tensor:
        if plane is None:
            return torch.ones(())
        return torch.from_numpy(plane).repeat_interleave(step, 1)[:, : codes.shape[1]]

    scales, minimums = spread(source.scales, scheme.block), spread(source.minimums, scheme.block)
    factors, offsets = spread(source.factors, scheme.group), spread(source.offsets, scheme.group)
    if scheme.nibbles:
        factors, offsets = offsets & 15, offsets >> 4
    weight = scales * factors * values
    if scheme.minimums or scheme.offsets:
        weight -= (minimums if scheme.minimums else scales) * offsets
    if source.order is None:
        return weight
    order = torch.from_numpy(source.order)
    return weight[:, order.argsort()[-source.inputs :]]  # the padding sorts first


class ReferenceOps(Ops):
    name = "reference"
    device = torch.device("cpu")

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def _pack(self, source: Source, bias: Tensor | None, gated: bool) -> Piece:
        """Never rounds to int8: those kernels are judged against the exact result."""
        if isinstance(source, Quantised):
            data = dequantise(source)
        else:
            data = source.values.to(
                source.held_as if source.held_as != torch.int8 else torch.float32
            )
        return Piece(data.float(), len(data) // 2 if gated else len(data), gated, bias)

    def round_to_int4(self, weight: Tensor) -> Quantised:
        """There is no one right result, so this takes that of the plainest kernel."""
        return CpuOps(1, isa="portable").round_to_int4(weight)

    def new_cache(self, blocks: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(blocks, 2, kv_heads, BLOCK_TOKENS * head_size, dtype=dtype)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.pieces[0].data[ids]

    def norm(
        self, x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None
    ) -> Tensor:
        centred = x if norm.rms else x - x.mean(-1, keepdim=True)
        y = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        for term in (norm.bias, residual):
            y = y if term is None else y + term
        return y.to(dtype)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        dtype: torch.dtype,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
    ) -> Tensor:
        y = torch.cat([functional.linear(x.float(), p.data, p.bias) for p in matrix.pieces], 1)
        activated = _ACTIVATIONS[activation](y[:, : matrix.outputs])
        y = activated * y[:, matrix.outputs :] if matrix.gated else activated
        return (y if residual is None else y + residual_scale * residual).to(dtype)

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        pairs_per_stream = len(frequencies) // positions.shape[1]
        turns = positions.float().repeat_interleave(pairs_per_stream, dim=1) * frequencies
        return torch.stack([turns.cos(), turns.sin()], dim=1) * scale

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        rotation: Rotation | None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Tensor:
        pages = cache.unflatten(3, (BLOCK_TOKENS, -1))
        kv_heads, head_size = pages.shape[2], pages.shape[4]
        heads = qkv.float().unflatten(1, (-1, head_size))
        query, key, value = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=1)

        def prepare(x: Tensor, norm: Norm | None) -> Tensor:
            x = x.clone() if norm is None else self.norm(x, norm, torch.float32)
            if rotation is not None:
                cos, sin = rotation.angles[:, None].unbind(2)
                pair = torch.arange(cos.shape[-1])
                first = 2 * rotation.stride * (pair // rotation.stride) + pair % rotation.stride
                second = first + rotation.stride
                u, v = x[..., first], x[..., second]
                x[..., first], x[..., second] = u * cos - v * sin, v * cos + u * sin
            return x

        written = torch.stack([prepare(key, key_norm), value], dim=1)
        pages[slots // BLOCK_TOKENS, :, :, slots % BLOCK_TOKENS] = written.to(cache.dtype)
        return prepare(query, query_norm).contiguous()

    def attend(
        self,
        query: Tensor,
        cache: Tensor,
        paging: Paging,
        scale: float,
        window: int = 0,
        slopes: Tensor | None = None,
    ) -> Tensor:
        pages = cache.unflatten(3, (BLOCK_TOKENS, -1))
        group = query.shape[1] // cache.shape[2]
        out = torch.zeros(query.shape)
        starts = paging.row_starts.tolist()
        for table, start, end in zip(paging.block_tables, starts, starts[1:], strict=False):
            if start == end:
                continue
            visible = paging.visible[start:end, None]
            at = torch.arange(int(visible.max()))
            stored = pages[table[at // BLOCK_TOKENS], :, :, at % BLOCK_TOKENS].float()
            keys, values = stored.repeat_interleave(group, dim=2).unbind(1)
            scores = scale * torch.einsum("thd,khd->htk", query[start:end].float(), keys)
            distance = at - paging.positions[start:end, None]
            if slopes is not None:
                scores += slopes[:, None, None] * distance
            hidden = (at >= visible) | (distance <= -window) if window else at >= visible
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[start:end] = torch.einsum("htk,khd->thd", weights, values)
        return out.flatten(1)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1)

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        return scores.argsort(dim=-1, descending=True, stable=True)[:, :k].int()

    def sample(self, scores: Tensor, draws: Draws) -> Tensor:
        ids = scores.argmax(-1).int()
        for i in draws.temperature.nonzero().flatten().tolist():
            scaled = (scores[i] - scores[i].max()) / draws.temperature[i]
            if scaled.isnan().any():
                continue
            ranked = scaled.sort(descending=True).values
            if 0 < (k := int(draws.top_k[i])) < len(ranked):
                ranked = ranked[ranked >= ranked[k - 1]]
            if draws.top_p[i] < 1:
                mass = ranked.double().softmax(0).cumsum(0)
                ranked = ranked[: int((mass < draws.top_p[i]).sum()) + 1]
            kept = (scaled >= ranked[-1]) & (scaled >= draws.min_p[i].log())
            noisy = scaled + gumbel_noise(draws.keys[i : i + 1], len(scaled))[0]
            ids[i] = noisy.masked_fill(~kept, -torch.inf).argmax()
        return ids
