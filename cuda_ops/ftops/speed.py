"""How fast a back end runs a model's matrices, for placement to compare workers by."""

import time
from typing import NamedTuple

import torch

from ftops.matrix import Dense, Matrix, Rows
from ftops.ops import Ops

_INPUTS = 2048
_PROMPT_TOKENS = 96
_SECONDS = 0.04  # for each of the two figures


class Speed(NamedTuple):
    bytes_per_s: float  # of weights at their full width, when a step has one token
    flops_per_s: float  # when a step has many


def measure(ops: Ops, dtype: torch.dtype) -> Speed:
    # Together the matrices outgrow most devices' caches, and one is enough to fill a GPU.
    outputs, count = (1024, 16) if ops.device.type == "cpu" else (16384, 4)
    weight = torch.rand(_INPUTS).to(dtype).expand(outputs, _INPUTS).contiguous()
    matrices = [ops.pack([Rows(Dense(weight, dtype))], dtype) for _ in range(count)]
    return Speed(
        bytes_per_s=weight.nbytes / _seconds_each(ops, matrices, 1),
        flops_per_s=2
        * _PROMPT_TOKENS
        * weight.numel()
        / _seconds_each(ops, matrices[:2], _PROMPT_TOKENS),
    )


def _seconds_each(ops: Ops, matrices: list[Matrix], tokens: int) -> float:
    """The best pass counts, because other work on the machine only ever adds time."""
    working = ops.working_dtype(matrices[0].dtype)
    x = torch.rand(tokens, _INPUTS).to(ops.device, working)
    passes: list[float] = []
    while len(passes) < 2 or sum(passes[1:]) < _SECONDS:  # the first pass warms up
        start = time.perf_counter()
        results = [ops.linear(x, matrix, working) for matrix in matrices]
        results[-1][0, 0].item()  # waits for the device
        passes.append(time.perf_counter() - start)
    return min(passes) / len(matrices)
