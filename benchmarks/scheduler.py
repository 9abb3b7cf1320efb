"""Times the coordinator's engine alone, with made-up stages and tokens.

python benchmarks/scheduler.py
"""

import gc
import heapq
import itertools
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator

from ftcluster import codec
from ftcluster.steps import SampledToken, Step, StepResult
from ftcoord.engine.blocks import BlockPool
from ftcoord.engine.engine import Engine, Policy
from ftcoord.engine.pipeline import Pipeline
from ftcoord.engine.request import Request, Update
from ftcoord.errors import RequestError

VOCABULARY, CONTEXT = 50_000, 1 << 17
STAGE_S, HOP_S = 0.010, 0.0003

rng = random.Random(0)


def engine_of(stages: int) -> Engine:
    engine = Engine(Policy(256, 10**6, prefix_cache=True, speculation=True), CONTEXT)
    pipeline = Pipeline(1, stages, CONTEXT, step_tokens=512, overhead_tokens=64)
    engine.start(pipeline, BlockPool(1 << 15))
    return engine


def request(prompt_tokens: int, new_tokens: int) -> Request:
    return Request("", rng.choices(range(VOCABULARY), k=prompt_tokens), new_tokens)


def steps(engine: Engine) -> Iterator[Step]:
    return (message for message in engine.poll() if isinstance(message, Step))


def result(step: Step) -> StepResult:
    sampled = {
        row.sequence: [SampledToken(rng.randrange(VOCABULARY), 0.0) for _ in range(row.samples)]
        for row in step.rows
    }
    return StepResult(step.epoch, step.number, sampled)


def ignore(_: Update | RequestError) -> None:
    pass


def busy_share(stages: int, clients: int) -> float:
    """Each client asks again as soon as it is answered. The engine's real time is counted too."""
    engine, numbers = engine_of(stages), itertools.count()
    returning: list[tuple[float, int, StepResult]] = []
    free_at, now, sent = [0.0] * stages, 0.0, 0
    while now < 30:
        fresh = [request(128, rng.randint(32, 96)) for _ in range(clients - len(engine.requests))]
        began = time.thread_time()
        for each in fresh:
            engine.submit(each, ignore)
        if returning:
            arrival, _, arrived = heapq.heappop(returning)
            now = max(now, arrival)
            engine.on_result(arrived)
        outgoing = list(steps(engine))
        now += time.thread_time() - began
        for step in outgoing:
            at, sent = now, sent + 1
            for stage in range(stages):
                at = free_at[stage] = max(at + HOP_S, free_at[stage]) + STAGE_S
            heapq.heappush(returning, (at + HOP_S, next(numbers), result(step)))
    return sent * STAGE_S / free_at[-1]


def step_seconds(sequences: int) -> dict[str, float]:
    """The median cost of each part of a decoding step's round."""
    engine, times = engine_of(1), []
    for _ in range(sequences):
        engine.submit(request(128, 400), ignore)
    in_flight: deque[Step] = deque()
    while engine.requests:
        marks = [time.thread_time()]
        sent = list(steps(engine))
        marks.append(time.thread_time())
        for step in sent:
            codec.encode_step(step).SerializeToString()
        marks.append(time.thread_time())
        in_flight += sent
        answer = result(in_flight.popleft())
        marks.append(time.thread_time())
        engine.on_result(answer)
        marks.append(time.thread_time())
        if sent and len(answer.sampled) == sequences:
            times.append([later - earlier for earlier, later in itertools.pairwise(marks)])
    scheduling, encoding, _, applying = map(statistics.median, zip(*times, strict=True))
    return {"scheduling": scheduling, "encoding": encoding, "applying its result": applying}


def seconds_to_serve(requests: list[Request]) -> float:
    engine, began = engine_of(1), time.thread_time()
    for each in requests:
        engine.submit(each, ignore)
    while engine.requests:
        for step in list(steps(engine)):
            codec.encode_step(step)
            engine.on_result(result(step))
    return time.thread_time() - began


def growth(make: Callable[[int], list[Request]], size: int) -> str:
    """Each round takes as long on both sides, so that both meet as much of the machine's noise."""

    def one_round() -> tuple[float, float]:
        small = statistics.mean(seconds_to_serve(make(size)) for _ in range(10))
        return small, seconds_to_serve(make(10 * size))

    small, large = map(statistics.median, zip(*(one_round() for _ in range(5)), strict=True))
    return f"{small * 1e3:.1f} ms, then {large * 1e3:.1f} ms: {large / small:.1f}x"


def main() -> None:
    gc.freeze()  # as the coordinator does
    for clients in (8, 16, 64, 256):
        print(f"8 stages of 10 ms, {clients} clients: {busy_share(8, clients):.1%} busy")
    for part, seconds in step_seconds(256).items():
        print(f"a step of 256 sequences, {part}: {seconds * 1e3:.2f} ms")
    queue = growth(lambda count: [request(32, 8) for _ in range(count)], 1000)
    print(f"a queue of 1,000 and of 10,000 requests: {queue}")
    prompt = growth(lambda length: [request(length, 8)], 10_000)
    print(f"a prompt of 10,000 and of 100,000 tokens: {prompt}")


if __name__ == "__main__":
    main()
