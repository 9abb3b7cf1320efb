"""How a matrix of floats or of int8 is stored on a GPU, and what follows any product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import functional

from ftcluster.spec import Activation
from ftops.matrix import Dense, Piece

_CHUNK_VALUES = 1 << 24  # converted at a time, so that loading needs little more than the weights
_NARROW = 1 / 40  # of the median channel's spread: about one step of int8


_ACTIVATIONS = (None, *get_args(Activation))


class Epilogue(NamedTuple):
    """As csrc/cuda/kernels.h takes it."""

    offsets: Tensor | None
    bias: Tensor | None
    times: Tensor | None
    residual: Tensor | None
    residual_scale: float
    activation: int
    gated: bool

    @classmethod
    def of(
        cls, piece: Piece, activation: Activation | None = None, times: Tensor | None = None
    ) -> Epilogue:
        times = None if times is None else times.float()
        return cls(None, piece.bias, times, None, 0.0, _ACTIVATIONS.index(activation), piece.gated)

    @property
    def is_idle(self) -> bool:
        terms = self.offsets, self.bias, self.times, self.residual
        return not self.activation and all(term is None for term in terms)


class Channels(NamedTuple):
    """For each input channel: weight = mean + spread * what is stored."""

    mean: Tensor
    spread: Tensor


@dataclass(frozen=True)
class DensePiece(Piece):
    """Row-major, padded with zeros so that the rows of both factors and of the product align.

    int8 has one scale for each row. That would wipe out an input channel whose weights hardly
    vary, and such channels can carry a model's largest activations, as in GPT-2's head. A matrix
    that has one is standardised along its channels first, which costs a few launches for each use.
    """

    scales: Tensor | None = None  # if data is int8
    channels: Channels | None = None

    @property
    def rows(self) -> int:
        return len(self.data)

    def prepare(self, x: Tensor, model: torch.dtype) -> Tensor:
        """x as the kernels take it. int8 meets it on the tensor cores, which take no float32."""
        dtype = self.data.dtype
        if dtype == torch.int8:
            dtype = torch.bfloat16 if model == torch.float32 else model
        return padded(x.to(dtype), self.data.shape[1])


def empty(beside: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=beside.device)


def padded(x: Tensor, width: int) -> Tensor:
    return x if x.shape[1] == width else functional.pad(x, (0, width - x.shape[1]))


def store_dense(
    source: Dense, bias: Tensor | None, gated: bool, device: torch.device, standardise: bool
) -> DensePiece:
    weight, int8 = source.values, source.held_as == torch.int8
    rows, inputs = weight.shape
    shape = (rows + -rows % 8, inputs + -inputs % 16)
    data = torch.zeros(shape, dtype=source.held_as, device=device)
    scales = torch.zeros(len(data), device=device) if int8 else None
    channels = None
    if int8 and standardise and _has_narrow_channel(weight):
        channels = _measure(weight, device)

    step = max(1, _CHUNK_VALUES // inputs)
    for start in range(0, rows, step):
        run = slice(start, min(start + step, rows))
        values = weight[run].to(device)
        if scales is not None:
            values = values.float()
            if channels:
                values = (values - channels.mean) / channels.spread
            scales[run] = values.abs().amax(1).clamp(min=1e-30) / 127
            values = (values / scales[run, None]).round()
        data[run, :inputs] = values

    outputs = rows // 2 if gated else rows
    return DensePiece(data, outputs, gated, bias, scales, channels)


def _has_narrow_channel(weight: Tensor) -> bool:
    spread = weight[:: 1 + len(weight) // 256].float().std(0, correction=0)
    return bool(spread.min() < _NARROW * spread.median())


def _measure(weight: Tensor, device: torch.device) -> Channels:
    """Spreads are at most 1, so that a float16 input cannot overflow when multiplied by them."""
    spread, mean = torch.std_mean(weight.float(), 0, correction=0)
    return Channels(mean.to(device), (spread / spread.max()).clamp(min=1e-3).to(device))
