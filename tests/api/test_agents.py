"""What an agent needs, through OpenAI's and Anthropic's own packages, on all three chat APIs."""

import json
import re
import secrets
from typing import Literal, NamedTuple

import openai
import pydantic
import pytest

from tests.api.support import HELLO, call, no_thinking


class Trip(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    by_train: bool


SCHEMA = Trip.model_json_schema() | {"additionalProperties": False}
BOOK = {"name": "book", "description": "Book it", "parameters": SCHEMA}
GREEDY = {"temperature": 0}


class Turn(NamedTuple):
    text: str
    calls: list  # of (id, name, arguments)
    history: list  # what the SDK's user sends back
    prompt_tokens: int
    cached_tokens: int
    parsed: object


class ChatApi:
    def __init__(self, oai, claude, stream, extra):
        self.client, self.stream, self.extra = oai.chat.completions, stream, extra

    def tools(self, forced):
        choice = {"type": "function", "function": {"name": "book"}} if forced else "auto"
        tool = {"type": "function", "function": BOOK | {"strict": forced}}
        return {"tools": [tool], "tool_choice": choice}

    def result(self, call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    def ask(self, system, messages, most, output=None, **body):
        body |= {"model": "tiny", "max_tokens": most, "extra_body": self.extra}
        body |= {"messages": [{"role": "system", "content": system}, *messages]}
        body |= {"response_format": output} if output else {}
        if self.stream:
            with self.client.stream(stream_options={"include_usage": True}, **body) as events:
                done = events.until_done().current_completion_snapshot
        else:
            done = (self.client.parse if output else self.client.create)(**body)
        message, usage = done.choices[0].message, done.usage
        calls = [
            (c.id, c.function.name, json.loads(c.function.arguments))
            for c in message.tool_calls or ()
        ]
        cached = usage.prompt_tokens_details.cached_tokens
        parsed = message.parsed if output else None
        return Turn(message.content or "", calls, [message], usage.prompt_tokens, cached, parsed)


class ResponsesApi:
    def __init__(self, oai, claude, stream, extra):
        self.client, self.stream, self.extra = oai.responses, stream, extra

    def tools(self, forced):
        choice = {"type": "function", "name": "book"} if forced else "auto"
        return {"tools": [{"type": "function", "strict": True, **BOOK}], "tool_choice": choice}

    def result(self, call_id, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    def ask(self, system, messages, most, output=None, **body):
        body |= {"model": "tiny", "max_output_tokens": most, "extra_body": self.extra}
        body |= {"instructions": system, "input": messages}
        body |= {"text_format": output} if output else {}
        if self.stream:
            with self.client.stream(**body) as events:
                done = list(events)[-1].response
        else:
            done = self.client.parse(**body)
        items, usage = done.output, done.usage
        calls = [
            (i.call_id, i.name, json.loads(i.arguments)) for i in items if i.type == "function_call"
        ]
        cached = usage.input_tokens_details.cached_tokens
        parsed = done.output_parsed if output else None
        return Turn(done.output_text, calls, items, usage.input_tokens, cached, parsed)


class MessagesApi:
    def __init__(self, oai, claude, stream, extra):
        self.client, self.stream, self.extra = claude.messages, stream, extra

    def tools(self, forced):
        tool = {"name": "book", "description": "Book it", "input_schema": SCHEMA, "strict": True}
        choice = {"type": "tool", "name": "book"} if forced else {"type": "auto"}
        return {"tools": [tool], "tool_choice": choice}

    def result(self, call_id, text):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return {"role": "user", "content": [block]}

    def ask(self, system, messages, most, output=None, **body):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={secrets.token_hex(3)};"
        body |= {
            "model": "tiny",
            "max_tokens": most,
            "messages": messages,
            "extra_body": self.extra,
        }
        body |= {"system": [{"type": "text", "text": text} for text in (billing, system)]}
        body |= {"output_format": output} if output else {}
        if self.stream:
            with self.client.stream(**body) as events:
                done = events.get_final_message()
        else:
            done = self.client.parse(**body)
        blocks, cached = done.content, done.usage.cache_read_input_tokens
        return Turn(
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
            [{"role": "assistant", "content": blocks}],
            done.usage.input_tokens + cached,
            cached,
            done.parsed_output,
        )


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(params=[ChatApi, ResponsesApi, MessagesApi])
def api(request, oai, claude, stream, tokenizer):
    return request.param(oai, claude, stream, GREEDY | {"logit_bias": no_thinking(tokenizer)})


def test_output_is_parsed_into_the_users_own_class(api):
    turn = api.ask("Plan", HELLO, 300, output=Trip)
    assert isinstance(turn.parsed, Trip)
    assert turn.parsed == Trip.model_validate_json(turn.text)


def test_a_forced_call_and_its_result_make_a_round_trip(api, client, tokenizer):
    first = api.ask("Plan", HELLO, 300, **api.tools(forced=True))
    [(call_id, name, arguments)] = first.calls
    assert name == "book"
    Trip.model_validate(arguments, strict=True)

    history = [*HELLO, *first.history, api.result(call_id, "booked")]
    second = api.ask("Plan", history, 4, **api.tools(forced=False))
    plain = [
        {"role": "system", "content": "Plan"},
        *HELLO,
        {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]},
        {"role": "tool", "tool_call_id": call_id, "content": "booked"},
    ]
    tools = [{"type": "function", "function": BOOK}]
    ids = tokenizer.apply_chat_template(plain, tools=tools, add_generation_prompt=True).input_ids
    assert second.prompt_tokens == len(ids)
    # Only the very same tokens find the blocks that the second turn left.
    assert client.generate(ids, max_new_tokens=1).usage.cached_tokens == (len(ids) - 1) // 16 * 16


def test_a_second_turn_finds_its_long_system_prompt_in_the_prefix_cache(api):
    system = secrets.token_hex(500)
    first = api.ask(system, HELLO, 4)
    second = api.ask(system, [*HELLO, {"role": "assistant", "content": "hi"}, *HELLO], 4)
    assert first.cached_tokens <= 16
    assert second.cached_tokens >= first.prompt_tokens - 16 > 500


CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LARK = 'start: "no" | "yes" "!"'
TRIP = r'\s*\{\s*"city"\s*:\s*"(Paris|Rome)"\s*,\s*"by_train"\s*:\s*(true|false)\s*\}\s*'


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, TRIP),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, TRIP),
        ({"response_format": {"type": "json_object"}}, r"\s*\{\}\s*"),
        (
            {"structured_outputs": {"json_object": True}},
            r"\s*\{\}\s*",
        ),
        ({"structured_outputs": {"json": SCHEMA}}, TRIP),
        ({"structured_outputs": {"regex": r"\d{3}-x"}}, r"\d{3}-x"),
        ({"structured_outputs": {"choice": ["up", "down"]}}, "up|down"),
        ({"structured_outputs": {"grammar": LARK}}, "no|yes!"),
        ({"guided_json": SCHEMA}, TRIP),
        ({"guided_regex": r"\d{3}-x"}, r"\d{3}-x"),
        ({"guided_choice": ["up", "down"]}, "up|down"),
        ({"guided_grammar": LARK}, "no|yes!"),
        ({"json_schema": json.dumps(SCHEMA)}, TRIP),
        ({"regex": r"\d{3}-x"}, r"\d{3}-x"),
        ({"grammar": LARK}, "no|yes!"),
    ],
)
def test_each_servers_name_for_a_constraint_holds_the_output(
    cluster, tokenizer, path, constraint, pattern
):
    given = {"messages": HELLO} if path == CHAT else {"prompt": "go"}
    bias = no_thinking(tokenizer) | {ord("{"): 50, ord("}"): 50}  # any object is then an empty one
    body = given | constraint | {"max_tokens": 400, "seed": 1, "logit_bias": bias}
    status, answer = call(cluster, "POST", path, body)
    assert status == 200, answer
    [choice] = answer["choices"]
    assert re.fullmatch(pattern, choice["message"]["content"] if path == CHAT else choice["text"])
    assert choice["finish_reason"] == "stop"


def test_only_an_allowed_tool_is_called(oai, tokenizer):
    tools = [{"type": "function", "function": BOOK | {"name": n, "strict": True}} for n in "abc"]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "b"}}]}
    completion = oai.chat.completions.create(
        model="tiny",
        messages=HELLO,
        tools=tools,
        tool_choice={"type": "allowed_tools", "allowed_tools": allowed},
        parallel_tool_calls=False,
        logit_bias=no_thinking(tokenizer),
        seed=1,
        n=4,
    )
    assert [c.message.tool_calls[0].function.name for c in completion.choices] == ["b"] * 4


def test_hints_change_nothing(oai):
    def text(**hints):
        body = {"model": "tiny", "messages": HELLO, "max_tokens": 4} | GREEDY | hints
        return oai.chat.completions.create(**body).choices[0].message.content

    assert text(prompt_cache_options={"mode": "implicit"}, reasoning_effort="low") == text()


def test_a_prompt_that_does_not_fit_has_the_code_that_frameworks_look_for(oai):
    with pytest.raises(openai.BadRequestError) as refusal:
        oai.chat.completions.create(model="tiny", messages=[{**HELLO[0], "content": "é" * 20000}])
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
    assert refusal.value.body["message"].startswith("This model's maximum context length is 32768")


def test_tokenize_and_detokenize_agree_with_transformers(cluster, tokenizer):
    text = "<|start|>Zé the"
    ids = tokenizer.encode(text)
    status, answer = call(cluster, "POST", "/tokenize", {"prompt": text, "return_token_strs": True})
    assert (status, answer["tokens"], answer["count"]) == (200, ids, len(ids))
    assert (answer["token_strs"][:2], answer["max_model_len"]) == (["<|start|>", "Z"], 32768)
    assert call(cluster, "POST", "/detokenize", {"tokens": ids}) == (200, {"prompt": text})

    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    assert call(cluster, "POST", "/tokenize", {"messages": HELLO})[1]["tokens"] == ids


UNSUPPORTED = {"type": "object", "not": {"required": ["a"]}}
CHAT_BODY = {"messages": HELLO, "max_tokens": 1}


@pytest.mark.parametrize(
    ("path", "field", "body"),
    [
        (CHAT, "regex", {"regex": "(", **CHAT_BODY}),
        (CHAT, "regex", {"regex": "a", "response_format": {"type": "json_object"}, **CHAT_BODY}),
        (CHAT, "response_format.type", {"response_format": {"type": "xml"}, **CHAT_BODY}),
        (CHAT, "response_format.type", {"response_format": {"schema": {}}, **CHAT_BODY}),
        (CHAT, "regex", {"regex": "a\ud800", **CHAT_BODY}),
        (CHAT, "structured_outputs.tag", {"structured_outputs": {"tag": "x"}, **CHAT_BODY}),
        (CHAT, "tool_choice", {"tool_choice": "required", **CHAT_BODY}),
        (CHAT, "tool_choice.function", {"tool_choice": {"type": "function"}, **CHAT_BODY}),
        (CHAT, "add_generation_prompt", {"add_generation_prompt": False, **CHAT_BODY}),
        (
            CHAT,
            "tools[0].function.parameters",
            CHAT_BODY
            | {"tools": [{"function": BOOK | {"strict": True, "parameters": UNSUPPORTED}}]},
        ),
        (
            COMPLETIONS,
            "response_format.json_schema.schema",
            {
                "prompt": "a",
                "response_format": {"type": "json_schema", "json_schema": {"schema": UNSUPPORTED}},
            },
        ),
        ("/tokenize", "prompt", {}),
        ("/tokenize", "prompt", {"prompt": "\ud800"}),
        ("/tokenize", "prompt", {"prompt": "a", "messages": HELLO}),
        ("/detokenize", "tokens", {"tokens": [1 << 20]}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(cluster, path, field, body):
    status, answer = call(cluster, "POST", path, body)
    assert (status, answer["error"]["param"]) == (400, field)
