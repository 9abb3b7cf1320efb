"""Reasoning and tool calls come apart the same way however the text is cut, in every format."""

import json
import random
from copy import copy
from functools import cache

import pytest

from ftcoord.api.chat import parser as parsers
from ftcoord.api.chat.calls import CallReader
from ftcoord.api.chat.dialect import dialect_of
from ftcoord.api.chat.formats import CALL_FORMATS, HERMES, LLAMA, parts_of
from ftcoord.api.chat.parser import ReplyParser, ReplyRules
from ftcoord.api.chat.schemas import Tool
from ftcoord.engine.events import Reasoning, Text, ToolCall, joined, text_of
from tests.api.families import CITY, FAMILIES, tokenizer_of

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "array"},
    "note": {"anyOf": [{"$ref": "#/$defs/note"}, {"type": "null"}]},
    "hot": {"type": "boolean"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"note": {"type": "string"}}}
TOOLS = {name: Tool(name, SCHEMA, "") for name in ("weather", "time")}
PARIS, TIME = ("weather", {"city": "Paris"}), ("time", {})
OBJECT = '{"name": "weather", "arguments": {"city": "Paris"}}'
QWEN = f"<tool_call>\n{OBJECT}\n</tool_call>"
BARE = '{"name": "weather", "parameters": {"city": "Paris"}}'
CODER = "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n"
GLM = "<tool_call>weather<arg_key>city</arg_key><arg_value>Paris</arg_value>"

every_family = pytest.mark.parametrize("name", FAMILIES)


@cache
def dialect(name):
    return dialect_of(tokenizer_of(FAMILIES[name]), {})


def parser_for(name="hermes", tools=TOOLS, phase="start", only_offered=False, **rules):
    formats = dict.fromkeys([dialect(name).calls, HERMES, LLAMA] if tools else [])
    calls = CallReader(list(formats), tools, held=False, only_offered=only_offered)
    return ReplyParser(ReplyRules(phase, dialect(name).thought, calls, **rules))


def events(pieces, *name, **rules):
    parser = parser_for(*name, **rules)
    fed = [parser.feed(piece, i == len(pieces) - 1) for i, piece in enumerate(pieces)]
    found = joined(event for some in fed for event in some)
    return [(e.name, json.loads(e.arguments)) if isinstance(e, ToolCall) else e for e in found]


def parse(text, *name, **rules):
    whole = events([text], *name, **rules)
    assert events([*text, ""], *name, **rules) == whole
    return whole


def cut(text, draw):
    cuts = sorted(draw.randint(0, len(text)) for _ in range(draw.randint(1, 12)))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def call_with(family, city):
    written = json.dumps(city, ensure_ascii=False)[1:-1] if family.escapes else city
    return family.call.replace(CITY, written), ("weather", {"city": city, "days": [1, True]})


def marks_of(family):
    texts = [family.call, *family.thought, family.answer, QWEN, "<|python_tag|>"]
    return sorted({part for text in texts for part in parts_of(text) if part[0] in "<["})


def test_every_format_has_a_family_that_is_known_by_its_template():
    assert {name: dialect(name).calls for name in FAMILIES} == CALL_FORMATS


@every_family
def test_a_family_s_reasoning_answer_and_call_are_read(name):
    family = FAMILIES[name]
    text, call = call_with(family, 'Saint "Étienne"\n')
    thought = "I plan".join(family.thought)
    assert parse(text, name) == [call]
    assert parse(thought + text, name) == [Reasoning("I plan"), call]
    assert parse(f"{thought}{family.answer}It rains", name) == [
        Reasoning("I plan"),
        Text("It rains"),
    ]
    assert parse(text + text, name) == [call, call]
    assert parse(text + text, name, parallel_calls=False) == [call]
    assert parse(dialect(name).calls.write([call, TIME]), name) == [call, TIME]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" a < b \n", [Text(" a < b \n")]),
        ("<think>\n\n</think>\n\nYes", [Text("Yes")]),
        ("<think>cut off at </thi", [Reasoning("cut off at </thi")]),
        ("Write <think> first", [Text("Write <think> first")]),
        ("<thin", [Text("<thin")]),
        (f"Wait.\n{QWEN}\n{QWEN}\nDone", [Text("Wait."), PARIS, PARIS, Text("Done")]),
        (f"<think>{QWEN}</think>No", [Reasoning(QWEN), Text("No")]),
        (f"<think>{QWEN} or not", [Reasoning(f"{QWEN} or not")]),
        (f"<think>I ask\n{QWEN}\n{QWEN}", [Reasoning("I ask"), PARIS, PARIS]),
        (f"<tool_call>{OBJECT}", [PARIS]),
        (f"<tool_call>{OBJECT}\n</tool_", [PARIS]),
        (f"<tool_call>{OBJECT}\n{QWEN}", [PARIS, PARIS]),
        (f"<tool_call>\n{QWEN}</tool_call>", [PARIS]),
        (f"{OBJECT}\n</tool_call>", [PARIS]),
        (f"<tool_call>{OBJECT}\n{OBJECT}}}</tool_call>", [PARIS, PARIS]),
        (f"<tool_call>\n```json\n{OBJECT}\n```\n</tool_call>", [PARIS]),
        (f"{QWEN}```sh\nls\n```", [PARIS, Text("```sh\nls\n```")]),
        ('<tool_call>[{"arguments": "{}", "name": "time"}]</tool_call>', [TIME]),
        ("<tool_call>{'name': 'weather', 'arguments': {'city': 'Paris',}}", [PARIS]),
        ('<tool_call>{"name": "f", "arguments": {"s": "a\nb"}}', [("f", {"s": "a\nb"})]),
        ('<tool_call>{"name": "weather", "args": {"city": "Paris"}}', [PARIS]),
        (f"<|python_tag|>{BARE}; {BARE}", [PARIS, PARIS]),
        (f"<think>ask</think>\n{BARE}", [Reasoning("ask"), PARIS]),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_untidy_replies_come_apart(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3-coder", "<function=time>\n</function>\n</tool_call>", [TIME]),
        (
            "qwen3-coder",
            f"{CODER}</parameter></tool_call>{CODER}</parameter></function>",
            [PARIS, PARIS],
        ),
        (
            "qwen3-coder",
            f"Use <function=time><parameter=s> so. {CODER}</parameter></function>",
            [Text("Use <function=time><parameter=s> so."), PARIS],
        ),
        (
            "qwen3-coder",
            "It is <function=name></function>",
            [Text("It is <function=name></function>")],
        ),
        ("glm-4.7", f"{GLM}{GLM}</tool_call>", [PARIS, PARIS]),
        ("glm-4.7", "In <tool_call> and </tool_call>", [Text("In <tool_call> and </tool_call>")]),
        ("glm-4.7", "Put it in <tool_call> tags", [Text("Put it in <tool_call> tags")]),
        ("gpt-oss", " to=functions.time<|channel|>commentary json<|message|>{}", [TIME]),
        ("gpt-oss", "<|channel|>analysis to=functions.time code<|message|>{}", [TIME]),
        ("gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", [Text("{}")]),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>One moment<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.time<|message|>{}",
            [Text("One moment"), TIME],
        ),
        (
            "gemma-4",
            '<|tool_call>call:f{a:{b:[<|"|>}<|"|>,-1.5]}}<tool_call|>',
            [("f", {"a": {"b": ["}", -1.5]}})],
        ),
        ("mistral-nemo", '[TOOL_CALLS] [{"name": "time", "id": "a1B2c3D4e"}]', [TIME]),
        ("glm-4", "Well<|assistant|>time\n{}<|assistant|>time\n{}", [Text("Well"), TIME, TIME]),
        ("glm-4", "time\nflies", [Text("time\nflies")]),
        (
            "chatglm3",
            "weather\n```python\ntool_call(city='l\\'eau \"', hot=True)\n```",
            [("weather", {"city": "l'eau \"", "hot": True})],
        ),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_family_s_other_spellings(name, text, expected):
    assert parse(text, name) == expected


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("city", "42", "42"),
        ("city", '"null"', '"null"'),
        ("city", "\n  indented\n", "\n  indented\n"),
        ("note", "null", None),
        ("note", "42", "42"),
        ("hot", "True", True),
        ("hot", "very", "very"),
        ("unlisted", "[1]", [1]),
        ("unlisted", "1 2", "1 2"),
    ],
)
def test_a_bare_value_is_typed_by_the_schema(key, text, value):
    call = f"<tool_call>\n<function=weather>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
    assert parse(call, "qwen3-coder") == [("weather", {key: value})]


@pytest.mark.parametrize(
    "text",
    [
        "Use <tool_call>like this</tool_call> to call.",
        '<tool_call>{"name": "time", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "time", "arguments": {"x": NaN}}</tool_call>',
        '<tool_call>{"name": "time", "arguments": {"x": "\\ud800"}}</tool_call>',
        '{"name": "Ada", "born": 1815}',
        '{"name": "time", "description": "It tells the time"}',
        '<tool_call>{"name": "", "arguments": {"x": 1}}</tool_call>',
        f"{BARE} is how I would ask.",
        '{"a": ' + "[" * 5000,
    ],
    ids=lambda text: text[:50],
)
def test_what_only_looks_like_a_call_stays_in_the_answer(text):
    assert parse(text) == [Text(text)]


@every_family
def test_a_call_that_is_cut_off_is_never_given_with_fewer_arguments(name):
    text, call = call_with(FAMILIES[name], "Paris")
    for length in range(len(text)):
        calls = [event for event in events([text[:length]], name) if isinstance(event, tuple)]
        assert calls in ([], [call])


@every_family
def test_a_tool_that_was_withheld_is_never_called(name):
    text, _ = call_with(FAMILIES[name], "Paris")
    found = parse(text, name, tools={"time": TOOLS["time"]}, only_offered=True)
    assert not any(isinstance(event, tuple) for event in found)


def test_calls_are_left_alone_when_no_tool_was_offered():
    assert parse(QWEN, tools={}) == [Text(QWEN)]


def test_the_prompt_may_have_opened_the_thought_or_the_answer():
    assert parse("\nhm\n</think>\nYes", phase="thought") == [Reasoning("hm"), Text("Yes")]
    assert parse(" <think>", phase="answer") == [Text(" <think>")]


def test_a_constrained_answer_keeps_its_marks_and_its_whitespace():
    answer = f"\n a {QWEN} "
    text = f"<think>hm</think>\n\n{answer}"
    assert parse(text, verbatim=True) == [Reasoning("hm"), Text(answer)]


@every_family
def test_an_answer_and_a_finished_call_are_not_held_back(name):
    family = FAMILIES[name]
    assert text_of(parser_for(name).feed(f"{family.answer}Hello", last=False)) == "Hello"
    if family.announced:
        fed = parser_for(name).feed(f"{call_with(family, 'Paris')[0]} Then", last=False)
        assert isinstance(fed[0], ToolCall)


def test_a_copy_goes_its_own_way():
    parser = parser_for()
    parser.feed("<thi", last=False)
    assert copy(parser).feed("nk>hm", last=True) == [Reasoning("hm")]
    assert parser.feed("s", last=True) == [Text("<this")]


@every_family
def test_any_cut_of_any_text_gives_the_same_events(name):
    family, draw = FAMILIES[name], random.Random(name)
    call = call_with(family, "Paris " * 30)[0]
    fragments = [*marks_of(family), *family.thought, family.answer, call, BARE, *"<[{}\"'\\ \n;a"]
    for _ in range(150):
        parts = draw.choices([*fragments, call[: draw.randrange(len(call))]] + [call] * 3, k=7)
        text = "".join(parts[: draw.randint(1, 7)])
        rules = {"phase": draw.choice(["start", "start", "thought", "answer"])}
        rules["verbatim"] = draw.random() < 0.2
        assert events(cut(text, draw), name, **rules) == events([text], name, **rules), text


@every_family
def test_marks_inside_strings_or_prose_lose_no_call(name):
    family, draw = FAMILIES[name], random.Random(name)
    marks = marks_of(family)

    def littered(marks):
        """Each mark has words round it. Without escapes, some runs of marks must end a string."""
        return "".join(f"so, {mark} and, " for mark in draw.choices(marks, k=4)) + "there"

    for _ in range(60):
        city = littered([mark for mark in marks if mark != '<|"|>'])
        text, call = call_with(family, city)
        closing = parts_of(family.thought[1])[0]
        thought = littered([mark for mark in marks if mark != closing])
        prose = littered(marks) if family.announced and not family.answer else ""
        reply = f"{thought.join(family.thought)}{prose}\n{text}"
        expected = [Reasoning(thought), *([Text(prose)] if prose else []), call]
        assert events(cut(reply, draw), name) == expected, reply


@every_family
def test_the_text_that_is_read_grows_in_step_with_the_reply(name, monkeypatch):
    family, read = FAMILIES[name], []

    class Counting(parsers.Cursor):
        def __init__(self, text, last):
            read.append(len(text))
            super().__init__(text, last)

    monkeypatch.setattr(parsers, "Cursor", Counting)
    unclosed = family.call.partition(CITY)[0]
    long_call = call_with(family, "word " * 4000)[0]
    for text in (long_call, " " * 20_000, family.thought[0] + unclosed * 300, unclosed * 300):
        read.clear()
        events([text[at : at + 8] for at in range(0, len(text), 8)], name)
        assert sum(read) < 20 * len(text)
