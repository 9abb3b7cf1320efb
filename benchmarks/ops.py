"""Times each op on the shapes of SmolLM2-360M, with random weights.

    python benchmarks/ops.py [--dtype float16] [--format Q4_K] [--gpu 0] [linear attend ...]

A line times a pass over all 32 layers, so weights and KV come from memory as they do in service.
The rows of a checkpoint's quantised format are lengthened to whole blocks.
"""

import argparse
import math
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ftcluster.formats import ROUNDED
from ftcluster.formats.quantised import LONGEST_BLOCK
from ftops.cpu import CpuOps
from ftops.cuda import CudaOps
from ftops.matrix import Dense, Matrix, Rows, Source
from ftops.ops import Ops, Scoring
from ftops.samples import FORMATS, random_quantised
from ftops.scenarios import Inputs, Sequences

LAYERS, HIDDEN, MLP, VOCABULARY = 32, 960, 2560, 49152
HEADS, KV_HEADS, HEAD_SIZE = 15, 5, 64
QKV = (HEADS + 2 * KV_HEADS) * HEAD_SIZE


class Workload(NamedTuple):
    name: str
    calls: list[Callable[[], Tensor]]
    bytes: int
    flops: int = 0


def source(given: Inputs, format: str | None, rows: int, inputs: int) -> Source:
    if format in FORMATS:
        return random_quantised(format, rows, inputs + -inputs % LONGEST_BLOCK)
    weight = given.host(rows, inputs).to(given.dtype) / 30
    if format == "int4":
        return given.ops.round_to(ROUNDED["int4"], weight)
    return Dense(weight, torch.int8 if format == "int8" else given.dtype)


def pack(given: Inputs, format: str | None) -> Iterator[Workload]:
    weight = source(given, format, 2 * MLP, HIDDEN)
    kept: list[Matrix] = []  # so that every call pays for fresh memory

    def call() -> Tensor:
        kept.append(given.ops.pack([Rows(weight)], given.dtype))
        del kept[:-10]
        return kept[-1].pieces[0].data

    yield Workload("50M weights", [call] * 10, 10 * call().nbytes)


def linear(given: Inputs, format: str | None) -> Iterator[Workload]:
    layer = [(QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * MLP, HIDDEN), (HIDDEN, MLP)]
    weights = [source(given, format, *shape) for shape in layer]
    matrices = [
        given.ops.pack([Rows(weight)], given.dtype, gated=weight.shape[0] == 2 * MLP)
        for weight in weights * LAYERS
    ]
    # As they are held, so that the rate is memory's own.
    size = sum(matrix.pieces[0].data.nbytes for matrix in matrices)
    for tokens in (1, 4, 8, 16, 32, 128, 512):
        x = {width: given.activations(tokens, width) for _, width in (w.shape for w in weights)}
        calls = [
            partial(given.ops.linear, x[m.inputs], m, given.working, "silu" if m.gated else None)
            for m in matrices
        ]
        flops = 2 * tokens * LAYERS * sum(math.prod(weight.shape) for weight in weights)
        yield Workload(f"{tokens} rows", calls, size, flops)


def attend(given: Inputs, format: str | None) -> Iterator[Workload]:
    for rows, past, tokens in (
        (1, 160, 1),
        (16, 160, 1),
        (1, 4095, 1),
        (1, 0, 1024),
        (1, 3840, 256),
    ):
        sequences = Sequences(given, [past + tokens] * rows, KV_HEADS, HEAD_SIZE)
        paging = sequences.paging([(past, tokens)] * rows)
        query = given.activations(rows * tokens, HEADS, HEAD_SIZE)
        shape = (len(sequences.cache), KV_HEADS, HEAD_SIZE)
        values = given.activations(*sequences.cache.shape)
        caches = [given.ops.new_cache(*shape, given.dtype).copy_(values) for _ in range(LAYERS)]
        yield Workload(
            f"{rows} x {tokens} after {past}",
            [partial(given.ops.attend, query, cache, paging, Scoring(0.125)) for cache in caches],
            LAYERS * rows * (past + tokens) * 2 * KV_HEADS * HEAD_SIZE * given.dtype.itemsize,
            LAYERS * int(paging.visible.sum()) * 4 * HEADS * HEAD_SIZE,
        )


def sample(given: Inputs, format: str | None) -> Iterator[Workload]:
    ops, scores = given.ops, given.scores(1, VOCABULARY, "plain")
    for name, settings in {
        "greedy": (0.0, 0, 1.0, 0.0),
        "temperature": (0.8, 0, 1.0, 0.0),
        "top-p": (0.8, 0, 0.9, 0.0),
        "top-k and top-p": (0.8, 50, 0.9, 0.0),
    }.items():
        yield Workload(name, [partial(ops.sample, scores, given.draws([settings]))], scores.nbytes)
    yield Workload("log_sum_exp", [partial(ops.log_sum_exp, scores)], scores.nbytes)
    yield Workload("top_k of 20", [partial(ops.top_k, scores, 20)], scores.nbytes)


GROUPS = {group.__name__: group for group in (linear, attend, sample, pack)}


def best_seconds(ops: Ops, workload: Workload, budget_s: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget_s:
        start = time.perf_counter()
        for call in workload.calls:
            call()
        if ops.device.type == "cuda":
            torch.cuda.synchronize(ops.device)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("--gpu", type=int, help="use this GPU instead of the CPU")
    parser.add_argument("--threads", type=int, default=len(cores))
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--format", choices=["int8", "int4", *FORMATS], help="of the weights")
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on each line")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"there is no group called {unknown.pop()}")

    torch.set_num_threads(1)
    ops = CpuOps(args.threads, cores) if args.gpu is None else CudaOps(args.gpu)
    print(f"{ops.name + ' kernels':32}{'ms':>10}{'GB/s':>10}{'GFLOP/s':>10}")
    for group in args.groups:
        for workload in GROUPS[group](Inputs(ops, getattr(torch, args.dtype)), args.format):
            seconds = best_seconds(ops, workload, args.seconds)
            flops = f"{workload.flops / seconds / 1e9:.0f}" if workload.flops else ""
            print(
                f"{group:8}{workload.name:24}{seconds * 1e3:10.3f}"
                f"{workload.bytes / seconds / 1e9:10.1f}{flops:>10}",
                flush=True,
            )


if __name__ == "__main__":
    main()
