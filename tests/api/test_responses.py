"""/v1/responses, judged by the types of OpenAI's package."""

import json
import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.support import HELLO, QWEN_CALL, WEATHER, call, named_events, no_thinking, say

PATH, END = "/v1/responses", "<|end|>"
TOOL = {"type": "function", **WEATHER}
EVENT = TypeAdapter(ResponseStreamEvent)


def streamed(cluster, body):
    events = named_events(call(cluster, "POST", PATH, body | {"stream": True})[1])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def test_a_stream_builds_the_same_items_as_a_whole_response(cluster, tokenizer):
    script = say(tokenizer, "<think>AB</think>CD", *QWEN_CALL, END)
    body = {"input": "hello", "tools": [TOOL]} | script
    events, (_, whole) = streamed(cluster, body), call(cluster, "POST", PATH, body)
    for event in events:
        EVENT.validate_python(event)
    response = Response.model_validate(whole)

    names = " ".join(event["type"].removeprefix("response.") for event in events)
    part = "output_item.added content_part.added ({0}.delta )+{0}.done content_part.done "
    part += "output_item.done "
    expected = f"created in_progress {part.format('reasoning_text')}{part.format('output_text')}"
    expected += "output_item.added function_call_arguments.delta function_call_arguments.done "
    assert re.fullmatch(expected + "output_item.done completed", names)

    items = events[-1]["response"]["output"]
    assert without_ids(items) == without_ids(whole["output"])
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == items
    assert all(e["item_id"] == items[e["output_index"]]["id"] for e in events if "item_id" in e)
    assert events[0]["response"]["output"] == []

    thought, _, called = response.output
    deltas = "".join(event.get("delta", "") for event in events)
    assert deltas == "ABCD" + called.arguments
    assert (thought.content[0].text, response.output_text) == ("AB", "CD")
    assert (called.name, json.loads(called.arguments)) == ("weather", {"city": "Paris"})
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_a_response_that_is_cut_short_says_so(cluster, tokenizer):
    body = {"input": "hello", "max_output_tokens": 2} | say(tokenizer, "ABC")
    last = EVENT.validate_python(streamed(cluster, body)[-1])
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_the_items_of_a_history_become_the_turns_of_a_chat(cluster, oai):
    made = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hello"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "so"}],
        },
        {"type": "function_call", "call_id": "c1", **made},
        {"type": "function_call_output", "call_id": "c1", "output": "rain"},
    ]
    turn = {"role": "assistant", "content": "so", "reasoning_content": "hm"}
    messages = [*HELLO, turn | {"tool_calls": [{"id": "c1", "function": made}]}]
    messages.append({"role": "tool", "tool_call_id": "c1", "content": "rain"})
    hints = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    response = oai.responses.create(
        input=items, tools=[TOOL, {"type": "web_search"}], max_output_tokens=1, **hints
    )
    body = {"messages": messages, "tools": [{"function": WEATHER}]}
    assert response.usage.input_tokens == call(cluster, "POST", "/tokenize", body)[1]["count"]


def test_a_call_keeps_its_namespace(oai, tokenizer):
    group = {"type": "namespace", "name": "mcp", "description": ""}
    tool = TOOL | {"strict": True, "parameters": {"type": "object", "additionalProperties": False}}
    [called] = oai.responses.create(
        input="go",
        tools=[group | {"tools": [tool]}],
        tool_choice="required",
        parallel_tool_calls=False,
        extra_body={"logit_bias": no_thinking(tokenizer), "seed": 1},
    ).output
    assert (called.type, called.namespace, called.name) == ("function_call", "mcp", "weather")


def test_a_custom_tool_is_called_with_plain_text(cluster, tokenizer):
    body = {"input": "go", "tools": [{"type": "custom", "name": "patch"}]}
    body |= {"tool_choice": {"type": "custom", "name": "patch"}, "temperature": 0}
    # An X wherever one may come, until the penalty puts it below the closing quote.
    body |= {
        "logit_bias": no_thinking(tokenizer) | {ord("X"): 2500, ord('"'): 2000},
        "frequency_penalty": 100,
    }
    *_, last = map(EVENT.validate_python, streamed(cluster, body))
    [called] = last.response.output
    assert (called.type, called.name, set(called.input)) == ("custom_tool_call", "patch", {"X"})

    result = {"type": "custom_tool_call_output", "call_id": called.call_id, "output": "ok"}
    history = {"input": [*HELLO, called.to_dict(), result], "max_output_tokens": 1}
    assert call(cluster, "POST", PATH, body | history)[0] == 200


def test_a_prompt_that_does_not_fit_fails_as_codex_expects(cluster, oai):
    *_, last = streamed(cluster, {"input": "é" * 20000})
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refusal:
        oai.responses.create(input="é" * 20000)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")


def test_a_setting_that_is_not_text_is_echoed_and_breaks_nothing(cluster):
    body = {"input": "a", "max_output_tokens": 1, "metadata": {"k": "\ud800"}}
    assert call(cluster, "POST", PATH, body)[1]["metadata"] == body["metadata"]


def test_a_huge_setting_is_not_echoed(cluster):
    body = {"input": "a", "max_output_tokens": 1, "metadata": {"k": [0.5] * 100_000}}
    answer = call(cluster, "POST", PATH, body)[1]
    assert (answer["metadata"], answer["max_output_tokens"]) == ({}, 1)


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}
UNSUPPORTED = {"type": "object", "not": {"required": ["a"]}}


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("previous_response_id", {"previous_response_id": "resp_1"}),
        ("conversation", {"conversation": "conv_1"}),
        ("response_format", {"response_format": {"type": "json_object"}}),
        ("max_tokens", {"max_tokens": 5}),
        ("text.format.type", {"text": {"format": {"schema": {"type": "object"}}}}),
        ("background", {"background": True}),
        ("truncation", {"truncation": "auto"}),
        ("include", {"include": ["message.output_text.logprobs"]}),
        ("input", {"input": []}),
        ("input[0].content", {"input": [IMAGE]}),
        ("input[0].type", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        ("input[0].role", {"input": [{"content": "a"}]}),
        ("tools[0].type", {"tools": [{"type": "file_search"}]}),
        ("tools[1].name", {"tools": [TOOL, TOOL]}),
        ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "function", "name": "other"}}),
        (
            "text.format.schema",
            {"text": {"format": {"type": "json_schema", "schema": UNSUPPORTED}}},
        ),
        ("max_output_tokens", {"max_output_tokens": 0}),
        (
            "tools[1].parameters",
            {"tools": [{"type": "web_search"}, TOOL | {"strict": True, "parameters": UNSUPPORTED}]},
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(cluster, field, body):
    status, answer = call(cluster, "POST", PATH, {"input": "a"} | body)
    assert (status, answer["error"]["param"]) == (400, field)
