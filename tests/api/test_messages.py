"""/v1/messages, judged by the types of Anthropic's package."""

import json
import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.api.support import (
    CONTEXT,
    HELLO,
    KEY,
    QWEN_CALL,
    WEATHER,
    call,
    connect,
    named_events,
    say,
)
from tests.support.cluster import Cluster

PATH, END = "/v1/messages", "<|end|>"
TOOL = {"name": "weather", "description": "Look it up", "input_schema": WEATHER["parameters"]}
BODY = {"model": "tiny", "max_tokens": 64, "messages": HELLO}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def test_a_stream_builds_the_same_blocks_as_a_whole_message(cluster, claude, tokenizer):
    script = say(tokenizer, "<think>AB</think>CD", *QWEN_CALL, END)
    body = BODY | THINKING | {"tools": [TOOL]}
    events = named_events(call(cluster, "POST", PATH, body | script | {"stream": True})[1])
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    names = " ".join(
        f"{e['type'].removeprefix('content_block_')}{e.get('index', '')}" for e in events
    )
    blocks = "".join(f"start{i} (delta{i} )+stop{i} " for i in range(3))
    assert re.fullmatch(f"message_start {blocks}message_delta message_stop", names)

    whole = Message.model_validate(call(cluster, "POST", f"{PATH}?beta=true", body | script)[1])
    with claude.messages.stream(**body, extra_body=script) as stream:
        built = stream.get_final_message()
    for message in (whole, built):
        thought, text, called = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("AB", "CD", "tool_use")
        assert (called.name, called.input) == ("weather", {"city": "Paris"})
        assert thought.signature
        assert message.usage.output_tokens == len(script["logit_bias"])


def test_thinking_is_shown_only_to_who_asks(claude, tokenizer):
    script = say(tokenizer, "<think>AB</think>CD", END)
    assert [block.text for block in claude.messages.create(**BODY, extra_body=script).content] == [
        "CD"
    ]


@pytest.mark.parametrize(
    ("body", "text", "reason", "sequence"),
    [
        ({}, "ABC", "end_turn", None),
        ({"max_tokens": 10 * CONTEXT}, "ABC", "end_turn", None),
        ({"max_tokens": 2}, "AB", "max_tokens", None),
        ({"stop_sequences": ["X", "BC"]}, "A", "stop_sequence", "BC"),
    ],
)
def test_a_message_says_why_it_ended(claude, tokenizer, body, text, reason, sequence):
    with claude.messages.stream(**BODY | body, extra_body=say(tokenizer, "ABC", END)) as stream:
        message = stream.get_final_message()
    ending = (message.content[0].text, message.stop_reason, message.stop_sequence)
    assert ending == (text, reason, sequence)


def test_count_tokens_counts_the_prompt_that_transformers_renders(claude, tokenizer):
    use = {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "t1", "is_error": True}
    result["content"] = [{"type": "text", "text": "no", "cache_control": {"type": "ephemeral"}}]
    thought = {"type": "thinking", "thinking": "hm", "signature": "s"}
    messages = [
        *HELLO,
        {"role": "assistant", "content": [thought, {"type": "text", "text": "so"}, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "again"}]},
    ]
    made = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    plain = [
        {"role": "system", "content": "Be brief"},
        *HELLO,
        {"role": "assistant", "content": "so", "reasoning_content": "hm", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "t1", "content": "Error: no"},
        {"role": "user", "content": "again"},
    ]
    tools = [{"type": "function", "function": WEATHER}]
    ids = tokenizer.apply_chat_template(plain, tools=tools, add_generation_prompt=True).input_ids

    body = {"model": "tiny", "system": "Be brief", "messages": messages, "tools": [TOOL]}
    usage = claude.messages.create(max_tokens=1, **body).usage
    assert claude.messages.count_tokens(**body).input_tokens == len(ids)
    assert usage.input_tokens + usage.cache_read_input_tokens == len(ids)


def test_a_last_turn_of_the_assistants_is_continued(claude, tokenizer):
    messages = [*HELLO, {"role": "assistant", "content": "Once"}]
    ids = tokenizer.apply_chat_template(messages, continue_final_message=True).input_ids
    assert claude.messages.count_tokens(model="tiny", messages=messages).input_tokens == len(ids)


def test_errors_have_anthropics_shape_and_words(cluster, locked, claude):
    with pytest.raises(anthropic.NotFoundError) as refusal:
        claude.messages.create(**BODY | {"model": "other"})
    assert ErrorResponse.model_validate(refusal.value.body).error.type == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 400\d\d tokens > "):
        claude.messages.create(**BODY | {"messages": [{"role": "user", "content": "é" * 20000}]})
    status, answer = call(locked, "POST", f"{PATH}/count_tokens", BODY, key=KEY[:-1])
    assert (status, answer["error"]["type"]) == (401, "authentication_error")


IMAGE = {"role": "user", "content": [{"type": "image", "source": {}}]}
MISPLACED = {"role": "user", "content": [{"type": "tool_use"}]}
UNSUPPORTED = {"type": "object", "not": {"required": ["a"]}}
FORMAT = {"type": "json_schema", "schema": UNSUPPORTED}


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("max_tokens", {"max_tokens": None}),
        ("messages", {"messages": []}),
        ("messages[0].content[0].type", {"messages": [IMAGE]}),
        ("messages[0].content[0].type", {"messages": [MISPLACED]}),
        ("response_format", {"response_format": {"type": "json_object"}}),
        ("parallel_tool_calls", {"parallel_tool_calls": False}),
        ("tool_choice.type", {"tools": [TOOL], "tool_choice": {"name": TOOL["name"]}}),
        ("mcp_servers", {"mcp_servers": [{"type": "url"}]}),
        ("stop_sequences", {"stop_sequences": [""]}),
        ("tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        (
            "tools[0].input_schema",
            {"tools": [TOOL | {"strict": True, "input_schema": UNSUPPORTED}]},
        ),
        ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "other"}}),
        ("output_config.format.schema", {"output_config": {"format": FORMAT}}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(cluster, field, body):
    status, answer = call(cluster, "POST", PATH, BODY | body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert answer["error"]["message"].startswith(f"{field} ")


@pytest.mark.slow
def test_a_waiting_stream_has_a_heartbeat_and_a_failure_is_its_last_event(tmp_path, model):
    with Cluster(tmp_path, model, workers=1, recovery_timeout_s=13) as cluster:
        cluster.workers["w0"].end()
        to_messages, to_responses = connect(cluster), connect(cluster)
        body = {"messages": HELLO, "max_tokens": 9, "stream": True}
        to_messages.request("POST", PATH, json.dumps(body))
        to_responses.request("POST", "/v1/responses", json.dumps({"input": "a", "stream": True}))
        messages, responses = (
            named_events(connection.getresponse().read().decode())
            for connection in (to_messages, to_responses)
        )
    assert [event["type"] for event in messages[:2]] == ["message_start", "ping"]
    assert ErrorResponse.model_validate(messages[-1]).error.type == "overloaded_error"
    assert [event["type"] for event in responses[1:3]] == ["response.in_progress"] * 2
    assert responses[-1]["response"]["error"]["code"] == "server_error"
