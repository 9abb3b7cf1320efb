"""Constrained streams on real daemons: valid, and the same bits however they are computed."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import jsonschema
import pytest

from benchmarks.random_schemas import random_schema
from ftcluster.v1.inference_pb2 import FINISH_REASON_END_ID, FINISH_REASON_LENGTH
from tests.constraints.support import record
from tests.support.checkpoints import END_ID
from tests.support.cluster import Cluster, request, wait_for
from tests.support.faulty_worker import Faults
from tests.support.streams import alone, together, transcript

pytestmark = pytest.mark.slow

# Its keys repeat, so drafts are proposed. Its values vary, so some of them are rejected.
ROW = record(a_rather_long_key={"enum": ["1", "22"]}, note={"type": "string", "maxLength": 3})
ROWS = {"type": "array", "items": ROW, "minItems": 3, "maxItems": 3}
CONSTRAINTS = [
    {"json_schema": json.dumps(ROWS)},
    {"regex": r"(\[0123-[0-9]\]){12}"},
    {"grammar": 'start: item{10}\nitem: "(0123" ("+" | item2) ")"\nitem2: /[0-9]/ /[A-C]/'},
]
ONE_LINE = {"logit_bias": {ord("\n"): -100}}  # or a random model spends its tokens on indents
REQUESTS = [
    {
        "prompt": [n + 1, 2, 3],
        "sampling": {"temperature": n % 2, "seed": n, "repetition_penalty": 1.1, **ONE_LINE},
        "stopping": {},
        "max_new_tokens": 250,
        "n": 1 + n % 2,
        **CONSTRAINTS[n % 3],
    }
    for n in range(6)
]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("constrained")
    with Cluster(folder, tiny_llama, stages=1, speculation=False, wait=False) as cluster:
        cluster.faults = {name: Faults(cluster, name) for name in "abc"}
        cluster.wait_ready()
        yield cluster


def outputs(cluster, prompt=(1,), **fields):
    fields = {"stopping": {}, "max_new_tokens": 100} | fields
    return cluster.inference.Generate(request(prompt, **fields), timeout=240).outputs


def test_beams_and_samples_are_among_the_choices(fleet):
    choices = {"texts": ["the rain", "the train", "été", "a", "ab"]}
    beams = outputs(fleet, choices=choices, beam_width=4, n=3)
    samples = outputs(fleet, choices=choices, n=8, sampling={"temperature": 5, "seed": 1})
    assert all(each.text in choices["texts"] for each in [*beams, *samples])
    assert {each.finish_reason for each in [*beams, *samples]} == {FINISH_REASON_END_ID}
    assert len({tuple(each.token_ids) for each in beams}) == 3
    assert len({each.text for each in samples}) > 1


def test_other_settings_yield_to_the_constraint(fleet):
    biased = {"temperature": 0, "logit_bias": {ord("x"): 100, END_ID: 100}}
    [output] = outputs(
        fleet, regex="[0-9]{3}", sampling=biased, prompt=[1, 2], prompt_logprobs=True
    )
    assert re.fullmatch("[0-9]{3}", output.text)

    [output] = outputs(fleet, regex="7", stopping={"ignore_eos": True}, max_new_tokens=4)
    assert (output.text, output.finish_reason) == ("7", FINISH_REASON_LENGTH)
    [output] = outputs(fleet, regex="7{1,3}", sampling=biased, stopping={"min_new_tokens": 5})
    assert (output.text, output.finish_reason) == ("777", FINISH_REASON_END_ID)


def test_a_bad_constraint_or_a_dead_end_disturbs_no_other_stream(fleet):
    expected = together(fleet, REQUESTS)
    streams = [fleet.stream(**each) for each in REQUESTS]
    no_two = {"bad_words": [{"ids": [ord("2")]}]}
    for fields, code, cause in [
        ({"json_schema": '{"not": {"type": "null"}}'}, "INVALID_ARGUMENT", "json_schema uses not"),
        ({"regex": "123", "sampling": no_two}, "INVALID_ARGUMENT", "leave no token"),
    ]:
        with pytest.raises(grpc.RpcError) as error:
            outputs(fleet, **fields)
        assert error.value.code().name == code
        assert cause in error.value.details()
    assert list(map(transcript, streams)) == expected


def test_the_bits_depend_on_no_split_draft_preemption_or_failover(fleet):
    expected = alone(fleet, REQUESTS)
    jsonschema.validate(json.loads(expected[0][0][0]), ROWS)
    assert all(tokens[-1][0] == END_ID for each in expected for _, tokens in each.values())

    fleet.restart_coordinator(stages=2, speculation=True, kv_cache_tokens=256)
    before = sum(worker.steps for worker in fleet.counters().workers)
    assert alone(fleet, REQUESTS[:1]) == expected[:1]
    steps = sum(worker.steps for worker in fleet.counters().workers) - before
    assert steps / 2 < len(expected[0][0][1]), "no draft was accepted"
    assert alone(fleet, REQUESTS) == expected

    for faults in fleet.faults.values():
        faults.arm("slow", "0.003")
    streams = [fleet.stream(**each) for each in REQUESTS]
    firsts = [next(stream) for stream in streams]
    fleet.wait_until(lambda status: status.queued)  # each had begun, so one has been preempted
    fleet.workers[fleet.stages()[-1].name].end()
    for faults in fleet.faults.values():
        faults.clear()
    whole = [[first, *rest] for first, rest in zip(firsts, streams, strict=True)]
    assert list(map(transcript, whole)) == expected
    assert fleet.wait_clean().failovers == 1

    fleet.restart_coordinator(stages=1, tensor_parallel=2)
    [output] = outputs(fleet, json_schema=json.dumps(ROWS), sampling=ONE_LINE, max_new_tokens=250)
    jsonschema.validate(json.loads(output.text), ROWS)


def test_a_worker_goes_on_stepping_while_it_compiles(tmp_path, tiny_llama):
    hold, program = (
        tmp_path / "hold",
        (sys.executable, Path(__file__).with_name("slow_compiler.py")),
    )
    with Cluster(tmp_path, tiny_llama, stages=1, wait=False) as cluster:
        cluster.start_worker("a", env={"HOLD": str(hold)}, program=program)
        cluster.wait_ready()
        hold.touch()
        waiting = cluster.stream([1], regex="held", stopping={})
        wait_for(hold.read_text)
        assert len(cluster.generate([1], max_new_tokens=5).token_ids) == 5
        hold.unlink()
        assert transcript(waiting)[0][0] == "held"


def test_a_real_model_at_temperature_1_meets_varied_schemas(tmp_path):
    def ended(seed):
        schema = random_schema(seed)
        sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "seed": seed}
        fields = {"json_schema": json.dumps(schema), "sampling": sampling, "max_new_tokens": 64}
        [output] = outputs(cluster, "A short example in JSON:\n", **fields)
        if output.finish_reason == FINISH_REASON_END_ID:
            jsonschema.validate(json.loads(output.text), schema)
        return output.finish_reason == FINISH_REASON_END_ID

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with Cluster(tmp_path, model, workers=1) as cluster, ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(ended, range(16))) >= 8
