"""Every op in plain torch. This defines what the kernels compute; it never serves requests."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ftcluster.formats import Quantised, Scheme
from ftcluster.spec import BLOCK_TOKENS, Activation
from ftops.cpu import CpuOps
from ftops.matrix import Matrix, Piece, Rows, dequantise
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
    Routing,
    Scoring,
)

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "clamped_silu": lambda x: x.clamp(max=7) * torch.sigmoid(1.702 * x.clamp(max=7)),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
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


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, [T, active]."""

    def best(keys: Tensor, count: int) -> Tensor:
        return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]

    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    keys = scores if routing.bias is None else scores + routing.bias
    groups = keys.unflatten(1, (routing.groups, -1))
    kept = best(groups.gather(2, best(groups, 2)).sum(2), routing.kept_groups)
    penalties = torch.full(groups.shape[:2], -torch.inf).scatter(1, kept, 0)
    chosen = best((groups + penalties[..., None]).flatten(1), routing.active)
    weights = scores.gather(1, chosen)
    if routing.renormalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen, weights * routing.scales[chosen]


def _one_of(stack: Matrix, index: int) -> Matrix:
    pieces = [
        replace(
            piece, data=piece.data[index], bias=None if piece.bias is None else piece.bias[index]
        )
        for piece in stack.pieces
    ]
    return replace(stack, pieces=tuple(pieces), count=1)


class ReferenceOps(Ops):
    name = "reference"
    device = torch.device("cpu")

    def working_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def _pack(self, rows: Rows, gated: bool) -> Piece:
        """Never rounds to int8: those kernels are judged against the exact result."""
        source, bias = rows
        if isinstance(source, Quantised):
            data = dequantise(source)
        else:
            data = source.values.to(
                source.held_as if source.held_as != torch.int8 else torch.float32
            )
        return Piece(data.float(), len(data) // 2 if gated else len(data), gated, bias)

    def _stack(self, pieces: list[Piece]) -> Piece:
        biases = [piece.bias for piece in pieces if piece.bias is not None]
        data = torch.stack([piece.data for piece in pieces])
        return replace(pieces[0], data=data, bias=torch.stack(biases) if biases else None)

    def round_to(self, scheme: Scheme, weight: Tensor) -> Quantised:
        """There is no one right result, so this takes that of the plainest kernel."""
        return CpuOps(1, isa="portable").round_to(scheme, weight)

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.pieces[0].data[ids]

    def norm(
        self, x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None
    ) -> Tensor:
        runs: Tensor = x.unflatten(-1, (-1, len(norm.weight)))
        centred = runs if norm.rms else runs - runs.mean(-1, keepdim=True)
        y = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        y = (y if norm.bias is None else y + norm.bias).flatten(-2)
        return (y if residual is None else y + residual).to(dtype)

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
        y = torch.cat([functional.linear(x.float(), p.data, p.bias) for p in matrix.pieces], 1)
        up = y[:, matrix.outputs :] if matrix.gated else times
        y = _ACTIVATIONS[activation](y[:, : matrix.outputs])
        if up is not None:
            y = y * (up.clamp(-7, 7) + 1 if activation == "clamped_silu" else up)
        return (y if residual is None else y + residual_scale * residual).to(dtype)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        by_head = x.float().unflatten(1, (stack.count, -1))
        return torch.einsum("thi,hoi->tho", by_head, stack.pieces[0].data).flatten(1)

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        mixture: Mixture,
        residual: Tensor | None = None,
        residual_scale: float = 1.0,
    ) -> Tensor:
        chosen, weights = route(logits, mixture.routing)
        out = torch.zeros(len(x), mixture.down.outputs)
        for expert in chosen.unique().tolist():
            tokens, choices = (chosen == expert).nonzero().unbind(1)
            up, down = _one_of(mixture.up, expert), _one_of(mixture.down, expert)
            hidden = self.linear(x[tokens], up, torch.float32, mixture.activation)
            out[tokens] += weights[tokens, choices, None] * self.linear(hidden, down, torch.float32)
        return out if residual is None else out + residual_scale * residual

    def angles(
        self, positions: Tensor, tables: Tensor, frequencies: Tensor, scale: float
    ) -> Tensor:
        pairs_per_stream = frequencies.shape[1] // positions.shape[1]
        turns = positions.float().repeat_interleave(pairs_per_stream, dim=1) * frequencies[tables]
        return torch.stack([turns.cos(), turns.sin()], dim=1) * scale

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor | None,
        rotation: Rotation | None,
        norms: HeadNorms = NO_NORMS,
    ) -> Tensor:
        pages = cache.unflatten(3, (BLOCK_TOKENS, -1))
        _, kinds, kv_heads, _, head_size = pages.shape
        heads = qkv.float().unflatten(1, (-1, head_size))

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

        if slots is None:
            return prepare(heads, norms.query)
        query, stored = heads.tensor_split([-kinds * kv_heads], dim=1)
        key, value = stored.tensor_split([kv_heads], dim=1)
        if norms.value:
            value = self.norm(value, norms.value, torch.float32)
        written = torch.cat([prepare(key, norms.key), value], dim=1).unflatten(1, (kinds, kv_heads))
        pages[slots // BLOCK_TOKENS, :, :, slots % BLOCK_TOKENS] = written.to(cache.dtype)
        return prepare(query, norms.query).contiguous()

    def attend(
        self, query: Tensor, cache: Tensor, paging: Paging, scoring: Scoring, value_size: int = 0
    ) -> Tensor:
        pages = cache.unflatten(3, (BLOCK_TOKENS, -1))
        (tokens, heads, head_size), window = query.shape, scoring.window
        out = torch.zeros(tokens, heads, value_size or head_size)
        growth = scoring.growth * (paging.positions // scoring.period).log1p()
        query = query.float() * scoring.scale * (1 + growth[:, None, None])
        sinks = torch.full([heads], -torch.inf) if scoring.sinks is None else scoring.sinks
        starts = paging.row_starts.tolist()
        for table, start, end in zip(paging.block_tables, starts, starts[1:], strict=False):
            if start == end:
                continue
            visible = paging.visible[start:end, None]
            at = torch.arange(int(visible.max()))
            stored = pages[table[at // BLOCK_TOKENS], :, :, at % BLOCK_TOKENS].float()
            stored = stored.repeat_interleave(heads // cache.shape[2], dim=2)
            keys, values = stored[:, 0], stored[:, -1, :, -out.shape[2] :]
            scores = torch.einsum("thd,khd->htk", query[start:end], keys)
            distance = at - paging.positions[start:end, None]
            if scoring.slopes is not None:
                scores += scoring.slopes[:, None, None] * distance
            hidden = (at >= visible) | (distance <= -window) if window else at >= visible
            scores = scores.masked_fill(hidden, -torch.inf)
            total = scores.logsumexp(-1, keepdim=True).logaddexp(sinks[:, None, None])
            out[start:end] = torch.einsum("htk,khd->thd", (scores - total).exp(), values)
        return out.flatten(1)

    def delta_rule(
        self, qkv: Tensor, gates: Tensor, states: Tensor, paging: Paging, rule: DeltaRule
    ) -> Tensor:
        (width, channels), heads = rule.taps.shape, len(rule.rates)
        keys = rule.key_heads * rule.key_size
        key_head = (rule.first + torch.arange(heads)) // rule.group % rule.key_heads
        betas = gates[:, :heads].sigmoid()
        decays = (rule.rates * functional.softplus(gates[:, heads:] + rule.biases)).exp()

        def unit(x: Tensor) -> Tensor:
            x = x.view(-1, rule.key_size)[key_head]
            return x * torch.rsqrt(x.square().sum(1, keepdim=True) + 1e-6)

        out = torch.zeros(len(qkv), heads, rule.values // heads)
        slots = paging.states.repeat_interleave(paging.row_starts.diff())
        for t, slot in enumerate(slots.tolist()):
            if paging.positions[t] == 0:
                states[slot] = 0
            recent, state = states[slot].tensor_split([(width - 1) * channels])
            window = torch.cat([recent, qkv[t]]).view(width, channels)
            recent.copy_(window[1:].flatten())
            q, k, v = functional.silu((window * rule.taps).sum(0)).tensor_split([keys, 2 * keys])
            state = state.view(heads, rule.key_size, -1).mul_(decays[t, :, None, None])
            error = v.view(heads, -1) - torch.einsum("hkv,hk->hv", state, unit(k))
            state += torch.einsum("h,hk,hv->hkv", betas[t], unit(k), error)
            out[t] = torch.einsum("hkv,hk->hv", state, unit(q)) / rule.key_size**0.5
        return out.flatten(1)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(-1)

    def logprobs(self, logits: Tensor, ids: Tensor) -> Tensor:
        rows = torch.arange(len(ids))
        return logits.log_softmax(1)[rows if ids.dim() == 1 else rows[:, None], ids]

    def recall(self, scores: Tensor, query: Tensor, priors: Tensor, examples: Examples) -> Tensor:
        nearness = priors + torch.einsum("sw,nw->sn", query, examples.keys)
        weights = examples.gain * (nearness.softmax(1) - examples.floor).clamp(min=0)
        return scores + torch.einsum("sn,nv->sv", weights, examples.values)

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
