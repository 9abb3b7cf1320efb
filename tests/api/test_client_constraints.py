"""Constrained output and forced tools, from ftclient and `ftctl generate`."""

import asyncio
import json
import re

import jsonschema
import pytest

import ftclient
from ftclient.constraint_files import read_schema
from ftcluster.errors import UserError
from tests.api.support import HELLO, WEATHER, ftctl

SCHEMA = {
    "type": "object",
    "properties": {"café": {"enum": ["thé", "\x7f\x85"]}, "cups": {"type": "boolean"}},
    "required": ["café", "cups"],
    "additionalProperties": False,
}
SAVED = json.dumps(SCHEMA, indent=2, ensure_ascii=False)
GRAMMAR = 'start: "(" DIGIT "+" DIGIT ")"\nDIGIT: /[0-9]/\n'


def meets_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


@pytest.mark.parametrize(
    ("constraint", "holds"),
    [
        ({"json_schema": SCHEMA}, meets_schema),
        ({"json_schema": SAVED}, meets_schema),
        ({"regex": "[a-f]{5}"}, re.compile("[a-f]{5}").fullmatch),
        ({"grammar": GRAMMAR}, re.compile(r"\(\d\+\d\)").fullmatch),
        ({"choices": ("yes", "no")}, {"yes", "no"}.__contains__),
    ],
)
def test_both_clients_send_each_kind_of_constraint(cluster, client, constraint, holds):
    async def streamed():
        async with ftclient.AsyncClient(cluster.address) as other:
            stream = other.stream("hello", max_new_tokens=200, **constraint)
            return "".join([response.outputs[0].text async for response in stream])

    text = client.generate("hello", max_new_tokens=200, **constraint).outputs[0].text
    assert holds(text)
    assert asyncio.run(streamed()) == text


@pytest.mark.parametrize("choice", [{"tool_choice": "required"}, {"tool_name": "order"}])
def test_a_strict_tool_can_be_forced(client, choice):
    tools = [{"name": "order", "parameters": SCHEMA, "strict": True}]
    tools += [WEATHER] if "tool_name" in choice else []
    settings = {"max_new_tokens": 200, "bad_words": [client.tokenize("<think>")], **choice}
    output = client.generate(HELLO, tools=tools, **settings).outputs[0]
    assert output.tool_calls[0].name == "order"
    assert meets_schema(output.tool_calls[0].arguments)


def test_a_constraint_is_never_lost_or_misread(client):
    with pytest.raises(TypeError, match="one constraint, not regex and choices"):
        client.generate("a", regex="a", choices=["b"])
    with pytest.raises(TypeError, match="a list of texts"):
        client.generate("a", choices="yes")
    with pytest.raises(TypeError, match="only a list of messages takes tool_choice"):
        client.generate("a", tool_choice="required")


def test_ftctl_prints_just_the_constrained_answer(cluster, tmp_path):
    def generate(*flags):
        result = ftctl(cluster, "generate", "hello", "--raw", "--max-new-tokens=200", *flags)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.removesuffix("\n")

    schema, grammar = tmp_path / "schema.json", tmp_path / "sum.lark"
    schema.write_text(SAVED, "utf-16", newline="\r\n")
    grammar.write_text(GRAMMAR, "utf-8-sig", newline="\r\n")
    assert meets_schema(generate("--json-schema", schema))
    assert re.fullmatch(r"\(\d\+\d\)", generate("--grammar", grammar))
    assert generate("--regex", r"a\x7f") == "a\x7f"  # an escape would break the form
    assert generate("--choice", "yes, sir", "--choice", "no") in ("yes, sir", "no")


def test_ftctl_fails_where_the_answer_would_not_have_its_form(cluster):
    for flags, status, cause in [
        (["--regex=[0-9]{50}", "--max-new-tokens=3"], 1, "cut off at --max-new-tokens 3"),
        (["--regex=a", "--choice=b"], 2, "only one of"),
        (["--regex=("], 2, "regex"),
        (["--json-schema", '{"type": "object"}'], 2, "cannot read the file"),
    ]:
        result = ftctl(cluster, "generate", "hello", "--raw", *flags)
        [line] = result.stderr.splitlines()
        assert (result.returncode, cause in line) == (status, True), line


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (SAVED.replace("\x85", "").encode("cp1252"), "save it as UTF-8"),
        (b" \r\n", "is empty"),
        (b'{\r\n  // a person\r\n  "type": "object"}', "line 2, column 3 ('// a person')"),
        (b'{"type": "object",}', "no comma before a closing bracket"),
        (b"{'type': 'object'}", "double quotes"),
        ("{“type”: “object”}".encode(), "“type”"),
        (b"type: object\n", "not JSON at line 1"),
        (b'{"type": "object"', "the end"),
        (b'[{"name": "Ada"}]', "which is an object"),
        (b'{"name": "Ada", "age": 36}', "not an example"),
        (b'{"name": "person", "schema": {"type": "object"}}', "wraps its schema in 'schema'"),
        (b'{"type": "json_schema", "json_schema": {}}', "wraps its schema in 'json_schema'"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * (17 << 20), "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_schema_gets_its_cause_named(tmp_path, saved, cause):
    (tmp_path / "schema.json").write_bytes(saved)
    with pytest.raises(UserError, match=re.escape(cause)):
        read_schema(tmp_path / "schema.json")
