"""An answer that is cut anywhere goes on from there, as a client in any language would ask."""

import grpc
import pytest

from ftclient.requests import generate_request
from ftcluster.v1 import inference_pb2 as pb
from tests.api.support import (
    CONTEXT,
    END_IDS,
    HELLO,
    QWEN_CALL,
    VOCAB_SIZE,
    WEATHER,
    WHOLE_CALL,
    no_thinking,
    say,
)
from tests.support.answers import joined

DRAWN = {"temperature": 1.0, "logprobs": True, "ignore_eos": True}  # and with no seed
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5}
CITY = WEATHER["parameters"] | {"required": ["city"], "additionalProperties": False}

# For each: its prompt, its settings, and what shows that it tests what it is named for.
CASES = {
    "penalties": lambda _: (
        "the end",
        DRAWN | PENALTIES | {"max_new_tokens": 10, "logit_bias": {7: 40, 8: 40}, "top_logprobs": 2},
        lambda outputs: len(outputs[0].token_ids) > len(set(outputs[0].token_ids)),
    ),
    "min_new_tokens": lambda _: (
        "the end",
        {"min_new_tokens": 5, "logit_bias": {END_IDS[1]: 100}},
        lambda outputs: len(outputs[0].token_ids) == 6,
    ),
    "a stop string held back": lambda tokenizer: (
        "a",
        say(tokenizer, *"xyz1234") | {"stop": ["yz?", "234"]},
        lambda outputs: (outputs[0].text, outputs[0].matched_stop) == ("xyz1", "234"),
    ),
    "stop_ids": lambda tokenizer: (
        "a",
        say(tokenizer, *"12345") | {"stop_ids": [tokenizer.convert_tokens_to_ids([*"234"])]},
        lambda outputs: outputs[0].text == "1234",
    ),
    "split characters": lambda tokenizer: (
        "a",
        say(tokenizer, "€", "𝄞", "<|end|>"),
        lambda outputs: outputs[0].text == "€𝄞" and len(outputs[0].token_ids) > 3,
    ),
    "n": lambda _: (
        "the end",
        DRAWN | {"n": 3, "max_new_tokens": 4, "prompt_logprobs": True},
        lambda outputs: len({tuple(output.token_ids) for output in outputs}) == 3,
    ),
    "scores alone": lambda _: (
        "the end",
        {"n": 2, "max_new_tokens": 0, "prompt_logprobs": True},
        lambda outputs: len(outputs) == 2,
    ),
    "beams": lambda _: (
        "the end",
        {"beam_width": 3, "n": 3, "max_new_tokens": 4, "logprobs": True},
        lambda outputs: len({output.score for output in outputs}) == 3,
    ),
    "a schema": lambda tokenizer: (
        HELLO,
        DRAWN | {"json_schema": CITY, "ignore_eos": False, "logit_bias": no_thinking(tokenizer)},
        lambda outputs: outputs[0].text.startswith('{"city"') and outputs[0].text.endswith("}"),
    ),
    "reasoning and calls": lambda tokenizer: (
        HELLO,
        say(tokenizer, "<think>", *"xy", "</think>", "z", *QWEN_CALL, WHOLE_CALL, "<|end|>")
        | {"tools": [WEATHER]},
        lambda outputs: (
            (outputs[0].reasoning, outputs[0].text) == ("xy", "z")
            and len({call.id for call in outputs[0].tool_calls}) == 2
        ),
    ),
}


def resuming(request, received):
    so_far, again = joined(received), pb.GenerateRequest()
    again.CopyFrom(request)
    again.request_id = so_far.request_id
    again.resume.CopyFrom(
        pb.Resume(seed=so_far.seed, fingerprint=so_far.fingerprint, outputs=so_far.outputs)
    )
    return again


def stream(cluster, request):
    return list(cluster.inference.GenerateStream(request, timeout=120))


@pytest.mark.parametrize("case", CASES)
def test_a_stream_goes_on_after_any_of_its_messages(cluster, tokenizer, case):
    prompt, settings, is_telling = CASES[case](tokenizer)
    request = generate_request(prompt, settings)
    messages = stream(cluster, request)
    whole = joined(messages)
    assert is_telling(whole.outputs)
    assert [each.HasField("seed") for each in messages] == [True] + [False] * (len(messages) - 1)
    for cut in range(1, len(messages) + 1):
        rest = stream(cluster, resuming(request, messages[:cut]))
        assert joined([*messages[:cut], *rest]) == whole
        assert rest[0].HasField("seed")
        assert rest[-1].usage.cached_tokens <= whole.usage.prompt_tokens


def test_generate_gives_the_rest_and_the_seed_repeats_the_answer(cluster):
    request = generate_request([3, 4, 5], DRAWN | {"max_new_tokens": 40, "n": 2})
    messages = stream(cluster, request)
    for received in (messages[: len(messages) - 1 or 1], messages):
        rest = cluster.inference.Generate(resuming(request, received))
        assert joined([*received, rest]) == joined(messages)
        assert rest.usage.cached_tokens <= 3
    request.sampling.seed = messages[0].seed
    assert cluster.inference.Generate(request).outputs == joined(messages).outputs


def test_calls_have_other_ids_in_other_turns_and_outputs(client, tokenizer):
    settings = say(tokenizer, WHOLE_CALL, "<|end|>") | {"tools": [WEATHER], "n": 2}
    answers = [
        client.generate(HELLO * turns, request_id=request_id, **settings)
        for turns, request_id in [(1, "same"), (2, "same"), (1, ""), (1, "")]
    ]
    assert len({output.tool_calls[0].id for each in answers for output in each.outputs}) == 8


def output(*ids, **fields):
    return {"outputs": [{"token_ids": ids, **fields}]}


@pytest.mark.parametrize(
    ("settings", "resume", "complaint"),
    [
        ({}, output(VOCAB_SIZE), "resume.outputs[0].token_ids holds the id 528"),
        ({}, output(-1, finish_reason=3), "resume.outputs[0].token_ids holds the id -1"),
        ({}, output(5, index=1), "resume.outputs[0].index must be from 0 to 0"),
        ({"n": 2}, {"outputs": [{}, {}]}, "resume.outputs[1].index must be from 0 to 1, and given"),
        ({}, {"outputs": [{}, {}]}, "resume.outputs has 2 entries; the limit is 1"),
        ({"max_new_tokens": 2}, output(5, 6), "has 2 tokens and no finish_reason"),
        ({}, output(*[5] * CONTEXT), f"may have only {CONTEXT - 1} in all"),
        ({}, output(*[5] * (CONTEXT + 1), finish_reason=3), f"the limit is {CONTEXT}"),
        ({}, output(5, END_IDS[1], 6), "ends with its token number 2"),
        ({"beam_width": 2}, output(5), "a beam arrives only whole"),
        ({"seed": 1}, {"seed": 2}, "resume.seed is 2, but sampling.seed is 1"),
        ({"regex": "a+"}, output(5, 6), "cannot be held to its constraint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_resume_is_refused_with_the_reason(cluster, settings, resume, complaint):
    request = generate_request([3], settings)
    request.resume.CopyFrom(pb.Resume(**resume))
    with pytest.raises(grpc.RpcError) as raised:
        stream(cluster, request)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert complaint in raised.value.details()
    assert cluster.status().failovers == 0


@pytest.mark.parametrize("change", [{"prompt": "b"}, {"sampling": {"top_k": 3}}])
def test_the_answer_to_one_request_does_not_go_on_under_another(cluster, change):
    request = generate_request("a", DRAWN | {"max_new_tokens": 3})
    again = resuming(request, stream(cluster, request)[:1])
    again.MergeFrom(pb.GenerateRequest(**change))
    with pytest.raises(grpc.RpcError, match=r"resume\.fingerprint does not match") as raised:
        stream(cluster, again)
    assert raised.value.code() == grpc.StatusCode.FAILED_PRECONDITION
