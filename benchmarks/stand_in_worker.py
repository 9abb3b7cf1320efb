"""ftworker with a simulated device, for stand_in.py. It takes ftworker's flags.

Only the Runner's arithmetic is replaced: a step takes $STEP_MS, and its tokens are made up.
"""

import os
import random
import time
from collections.abc import Mapping

import numpy as np

from ftcluster.steps import Activations, Row, SampledToken
from ftops.speed import Speed
from ftworker import cli, device
from ftworker.history import History
from ftworker.model.runner import Runner

STEP_S = float(os.environ["STEP_MS"]) / 1000
H100 = Speed(bytes_per_s=3e12, flops_per_s=7e14)  # sizes the steps of a prompt

_SPIN_S = 0.0003  # CUDA spins while it waits. A sleep alone would overshoot, and look like a gap.


def forward(runner: Runner, rows: list[Row], activations: Activations | None) -> Activations:
    done = time.perf_counter() + STEP_S
    tokens = sum(len(row.tokens) for row in rows)
    stream = np.zeros((tokens, runner._spec.stream_size), np.int16)  # as bfloat16
    wait_until(done)
    return stream


def sample(
    runner: Runner,
    rows: list[Row],
    activations: Activations | None,
    histories: Mapping[int, History],
) -> list[SampledToken]:
    done = time.perf_counter() + STEP_S
    tokens = random.choices(range(runner._spec.vocab_size), k=sum(row.samples for row in rows))
    sampled = [SampledToken(token, -1.0) for token in tokens]
    wait_until(done)
    return sampled


def wait_until(done: float) -> None:
    time.sleep(max(0, done - _SPIN_S - time.perf_counter()))
    while time.perf_counter() < done:
        os.sched_yield()


if __name__ == "__main__":
    Runner.forward, Runner.sample = forward, sample
    device.measure = lambda *_: H100
    cli.main()
