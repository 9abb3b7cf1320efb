"""Times each op on the shapes of SmolLM2-360M, with random weights.

    python benchmarks/ops.py --threads 2 --dtype bfloat16 [--int8] [--gpu 0] [linear attend ...]

A line times a pass over all 32 layers, so weights and KV come from memory as they do in service.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ftops.cpu import CpuOps
from ftops.cuda import CudaOps
from ftops.matrix import Matrix
from ftops.ops import Ops
from ftops.scenarios import Inputs, Sequences

LAYERS, HIDDEN, MLP, VOCABULARY = 32, 960, 2560, 49152
HEADS, KV_HEADS, HEAD_SIZE = 15, 5, 64
QKV = (HEADS + 2 * KV_HEADS) * HEAD_SIZE


class Workload(NamedTuple):
    name: str
    calls: list[Callable[[], Tensor]]
    bytes: int
    flops: int = 0


def pack(given: Inputs, int8: bool) -> Iterator[Workload]:
    weight = given.host(2 * MLP, HIDDEN).to(given.dtype)
    kept: list[Matrix] = []  # so that every call pays for fresh memory

    def call() -> Tensor:
        kept.append(given.pack(weight, int8=int8))
        del kept[:-10]
        return kept[-1].data

    yield Workload("100 MB", [call] * 10, 10 * weight.nbytes)


def linear(given: Inputs, int8: bool) -> Iterator[Workload]:
    layer = [(QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * MLP, HIDDEN), (HIDDEN, MLP)]
    weights = [given.host(*shape).to(given.dtype) / 30 for shape in layer]
    matrices = [
        given.pack(weight, gated=len(weight) == 2 * MLP, int8=int8) for weight in weights * LAYERS
    ]
    size = sum(
        matrix.pieces[0].data.nbytes for matrix in matrices
    )  # as held, so GB/s is memory's own
    for tokens in (1, 4, 8, 16, 32, 128, 512):
        x = {width: given.activations(tokens, width) for width in (HIDDEN, MLP)}
        calls = [
            partial(given.ops.linear, x[m.inputs], m, given.working, "silu" if m.gated else None)
            for m in matrices
        ]
        flops = 2 * tokens * LAYERS * sum(weight.numel() for weight in weights)
        yield Workload(f"{tokens} rows", calls, size, flops)


def attend(given: Inputs, int8: bool) -> Iterator[Workload]:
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
            [partial(given.ops.attend, query, cache, paging, 0.125) for cache in caches],
            LAYERS * rows * (past + tokens) * 2 * KV_HEADS * HEAD_SIZE * given.dtype.itemsize,
            LAYERS * int(paging.visible.sum()) * 4 * HEADS * HEAD_SIZE,
        )


def sample(given: Inputs, int8: bool) -> Iterator[Workload]:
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
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on each line")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"there is no group called {unknown.pop()}")

    torch.set_num_threads(1)
    ops = CpuOps(args.threads, cores) if args.gpu is None else CudaOps(args.gpu)
    print(f"{ops.name + ' kernels':32}{'ms':>10}{'GB/s':>10}{'GFLOP/s':>10}")
    for group in args.groups:
        for workload in GROUPS[group](Inputs(ops, getattr(torch, args.dtype)), args.int8):
            seconds = best_seconds(ops, workload, args.seconds)
            flops = f"{workload.flops / seconds / 1e9:.0f}" if workload.flops else ""
            print(
                f"{group:8}{workload.name:24}{seconds * 1e3:10.3f}"
                f"{workload.bytes / seconds / 1e9:10.1f}{flops:>10}",
                flush=True,
            )


if __name__ == "__main__":
    main()
