"""Reasoning and tool calls come apart the same way however the text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftcoord.api.replies import ReplyParser

TOOLS = {"weather", "time"}
PARIS = ("weather", {"city": "Paris"})
QWEN = '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>'
LLAMA = '{"name": "weather", "parameters": {"city": "Paris"}}'


def parse(pieces, tools=TOOLS, thinking=False):
    parser = ReplyParser(tools, thinking)
    replies = [parser.feed(piece, i == len(pieces) - 1) for i, piece in enumerate(pieces)]
    return (
        "".join(reply.reasoning for reply in replies),
        "".join(reply.text for reply in replies),
        [(call.name, json.loads(call.arguments)) for reply in replies for call in reply.tool_calls],
    )


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (" a < b \n", ("", " a < b \n", [])),
        ("<think>\nhm\n</think>\n\nYes", ("hm", "Yes", [])),
        ("<think>\n\n</think>\n\nYes", ("", "Yes", [])),
        ("<think>cut off at </thi", ("cut off at </thi", "", [])),
        ("Write <think> first", ("", "Write <think> first", [])),
        ("<thin", ("", "<thin", [])),
        (QWEN, ("", "", [PARIS])),
        (f"<think>ask</think>Wait.\n{QWEN}\n{QWEN}\n", ("ask", "Wait.", [PARIS, PARIS])),
        (f"<think>{QWEN}</think>No", (QWEN, "No", [])),
        (QWEN.removesuffix("</tool_call>"), ("", "", [PARIS])),
        (
            '<tool_call>[{"name": "time", "arguments": "{}"}]</tool_call>',
            ("", "", [("time", {})]),
        ),
        (LLAMA, ("", "", [PARIS])),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", ("", "", [PARIS, PARIS])),
        (f"<think>ask</think>\n{LLAMA}", ("ask", "", [PARIS])),
    ],
)
def test_a_reply_comes_apart_whole_or_a_character_at_a_time(text, parts):
    assert parse([text]) == parse([*text, ""]) == parts


@pytest.mark.parametrize(
    "text",
    [
        QWEN[:40],
        "Use <tool_call>like this</tool_call> to call.",
        '<tool_call>{"name": "time", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "time", "arguments": {"x": NaN}}</tool_call>',
        '<tool_call>{"name": "time", "arguments": {"x": "\\ud800"}}</tool_call>',
        '{"name": "Ada", "born": 1815}',
        f"{LLAMA} is how I would ask.",
        "{" + "[" * 5000,
    ],
    ids=lambda text: text[:50],
)
def test_what_only_looks_like_a_call_stays_in_the_answer(text):
    assert parse([text]) == parse([*text]) == ("", text, [])


def test_calls_are_left_alone_when_no_tool_was_offered():
    assert parse([QWEN], tools=set()) == ("", QWEN, [])


def test_reasoning_that_the_prompt_opened_is_kept_apart():
    assert parse(["\nhm\n</th", "ink>\nYes"], thinking=True) == ("hm", "Yes", [])


def test_an_ordinary_answer_is_not_held_back():
    assert ReplyParser(TOOLS, thinking=False).feed("Hello", last=False).text == "Hello"


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", QWEN, LLAMA]


@given(st.lists(st.sampled_from([*FRAGMENTS, *"<{ \n;a"])).map("".join), st.booleans(), st.data())
def test_the_parts_do_not_depend_on_the_cuts(text, thinking, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert parse(pieces, thinking=thinking) == parse([text], thinking=thinking)
