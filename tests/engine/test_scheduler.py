"""How prompts are cut into steps, and how many of those are on their way."""

from dataclasses import replace

import pytest

from ftcluster.steps import SampledToken, Step, StepResult
from ftcoord.engine.blocks import BlockPool
from ftcoord.engine.engine import Engine, Policy
from ftcoord.engine.pipeline import Pipeline
from ftcoord.engine.placement import Capacity
from ftcoord.engine.request import Request
from tests.engine.symbolic import make_placer, make_spec


def engine_of(stages, step_tokens=4096, overhead_tokens=4, attention=()):
    engine = Engine(Policy(8, 8, prefix_cache=True, speculation=False), 8192)
    pipeline = Pipeline(1, stages, 8192, step_tokens, overhead_tokens, attention)
    engine.start(pipeline, BlockPool(1024))
    return engine


def submit(engine, prompt, new_tokens=1):
    engine.submit(Request("", list(prompt), new_tokens), lambda _: None)


def poll(engine):
    return [message for message in engine.poll() if isinstance(message, Step)]


def answer(engine, step):
    sampled = {row.sequence: [SampledToken(1, 0.0)] * row.samples for row in step.rows}
    engine.on_result(StepResult(step.epoch, step.number, sampled))


def chunks_of(engine, prompt):
    submit(engine, prompt)
    return chunks_to_the_end(engine)


def chunks_to_the_end(engine):
    sizes = []
    while steps := poll(engine):
        for step in steps:
            sizes += [len(row.tokens) for row in step.rows]
            answer(engine, step)
    return sizes


def time_through(sizes, stages, overhead):
    free_at = [0] * stages
    for size in sizes:
        at = 0
        for stage in range(stages):
            at = free_at[stage] = max(at, free_at[stage]) + overhead + size
    return free_at[-1]


@pytest.mark.parametrize("stages", [1, 2, 8])
@pytest.mark.parametrize(("length", "overhead"), [(128, 4), (1024, 4), (1024, 400), (20, 400)])
def test_no_other_chunk_size_gets_a_lone_prompt_through_much_sooner(stages, length, overhead):
    def cut(size):
        return [min(size, length - at) for at in range(0, length, size)]

    sizes = chunks_of(engine_of(stages, overhead_tokens=overhead), range(length))
    best = min(time_through(cut(size), stages, overhead) for size in range(1, length + 1))
    assert sum(sizes) == length
    assert time_through(sizes, stages, overhead) <= 1.02 * best


def test_a_prompt_is_cut_by_what_the_prefix_cache_leaves_of_it():
    engine = engine_of(2)
    chunks_of(engine, range(4096))
    assert chunks_of(engine, range(4096 + 64)) == chunks_of(engine_of(2), range(64)) == [16] * 4


def test_a_prompt_that_loses_its_cached_prefix_to_a_new_plan_is_cut_like_a_fresh_one():
    engine = engine_of(2)
    fresh = chunks_of(engine, range(4097))
    submit(engine, range(4097))
    [step], pipeline = poll(engine), engine.schedulers[1].pipeline
    assert len(step.rows[0].tokens) == 1
    engine.halt(1)
    engine.start(replace(pipeline, epoch=2), BlockPool(1024))
    assert chunks_to_the_end(engine) == fresh


def test_a_lone_stage_has_large_chunks_waiting_unless_a_stream_would_be_held_up():
    engine = engine_of(1, step_tokens=32)
    submit(engine, range(1000, 1256), new_tokens=100)
    steps = poll(engine)
    assert [len(step.rows[0].tokens) for step in steps] == [128, 128]
    submit(engine, range(100, 300))
    for _ in range(4):
        answer(engine, steps.pop(0))
        steps += poll(engine)
        assert [len(row.tokens) for row in steps[-1].rows] == [1, 31]


def test_a_lone_stage_has_a_streams_next_step_at_hand_but_none_past_its_end():
    engine = engine_of(1)
    submit(engine, range(10), new_tokens=5)
    steps, sent = poll(engine), []
    while steps:
        sent.append((len(steps), steps[0].rows[0].start, steps[0].rows[0].ahead))
        answer(engine, steps.pop(0))
        steps += poll(engine)
    assert sent == [(2, 0, 0), (2, 10, 1), (2, 11, 1), (2, 12, 1), (1, 13, 1)]


def test_steps_beside_a_stream_keep_their_cost_as_a_prompts_context_grows():
    """Here a position's attention costs a thousandth of a token's products."""
    engine = engine_of(1, step_tokens=256, attention=((8192, 0.001),))
    submit(engine, [5], new_tokens=1000)
    steps = poll(engine)
    submit(engine, range(8000))
    costs = []
    while len(engine.requests) == 2:
        answer(engine, steps.pop(0))
        [step] = poll(engine)
        steps.append(step)
        if len(step.rows) == 2:
            positions = [at for row in step.rows for at in range(row.start, row.end)]
            costs.append(sum(1 + at / 1000 for at in positions))
    assert 0.85 * 256 < min(costs[:-1]) <= max(costs) <= 256


def test_attention_is_priced_by_the_model_and_only_within_a_window():
    spec = make_spec(2, heads=4, layer_values=1000)
    windowed = spec.layers[1].replace(mixer=spec.layers[1].mixer.replace(window=100))
    placer = make_placer(spec.replace(layers=(spec.layers[0], windowed)))
    placement = placer.place([Capacity(1 << 30, 1e6, 1e6)])
    pipeline = Pipeline(1, 1, 4096, placement.step_tokens, 1, placement.attention)
    flops = 2 * 2 * 1000 + 4 * 4 * (3000 + 100)
    assert pipeline.cost(3000, 1) == pytest.approx(flops / 1e6 / 0.3 * placement.step_tokens, 0.15)


def test_a_short_prompt_overtakes_a_long_one_but_its_twin_waits_for_the_cache():
    engine, cached = engine_of(1, step_tokens=32), []
    submit(engine, range(4000))
    first, second = poll(engine)
    engine.submit(
        Request("", list(range(4001)), 1), lambda update: cached.append(update.cached_tokens)
    )
    submit(engine, range(5000, 5020))
    answer(engine, first)
    [third] = poll(engine)
    assert [len(row.tokens) for row in third.rows] == [20, 108]
    answer(engine, second)
    answer(engine, third)
    chunks_to_the_end(engine)
    assert cached[0] > 3700
