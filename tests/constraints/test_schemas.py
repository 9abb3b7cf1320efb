"""Whatever a schema's grammar allows meets the schema, and the usual schemas have a grammar."""

import datetime
import enum
import json
import random
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for

from benchmarks.random_schemas import random_schema
from ftcoord.api.constraints import Refusal
from ftcoord.api.schemas.formats import _WITHOUT_LOOKAHEAD
from tests.constraints.support import admits, compiled, nested, record, wander

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def outputs(schema, count):
    grammar, rng = compiled(schema), random.Random(0)
    return list(filter(None, (wander(grammar, rng) for _ in range(count))))


def some_outputs(schema, count=8):
    texts = outputs(schema, count)
    assert texts
    return texts


def assert_valid(schema, texts):
    kind = validator_for(schema, Draft202012Validator)
    for text in texts:
        kind(schema, format_checker=kind.FORMAT_CHECKER).validate(json.loads(text))


def test_random_outputs_meet_varied_schemas():
    ended = 0
    for schema in map(random_schema, range(200)):
        texts = outputs(schema, 1)
        assert_valid(schema, texts)
        ended += len(texts)
    assert ended > 180


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"  # so the schema does not require what pydantic does
    lives: int = pydantic.Field(ge=0, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog", "puppy"]
    friend: "Dog | None" = pydantic.Field(None, description="Another dog.", deprecated=True)


@pytest.mark.parametrize(
    "annotation",
    [
        *(datetime.date, datetime.time, datetime.datetime, pydantic.UUID4, pydantic.Base64Bytes),
        *(Path, bytes, pydantic.SecretStr, Any, Colour, Literal[1, "a", None], tuple[int, str]),
        *(dict[str, int], dict[Colour, int], dict[Literal["only"], int], list[Dog], Cat | Dog),
        dict[Annotated[str, pydantic.Field(pattern="^k[0-9]$")], bool],
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_pydantic_takes_what_its_schemas_allow(annotation):
    model = pydantic.create_model("Model", description=(annotation, ...))
    for text in some_outputs(model.model_json_schema()):
        model.model_validate_json(text)


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
TAGGED = [record(tag={"type": "number", "const": n}, x=INTEGER) for n in (1, 2)]


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        ({}, [1, {"a": None}]),
        ({"type": "object"}, {"any": ["key"]}),
        ({"type": "object", "properties": {}}, {}),
        ({"type": "object", "required": ["a"], "properties": {"b": INTEGER}}, {"b": 1, "a": "x"}),
        (record(a=INTEGER) | {"additionalProperties": STRING}, {"a": 1, "b": "x"}),
        ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, {"k": 1}),
        ({"anyOf": [{"not": {}}, STRING]}, "x"),
        ({"oneOf": TAGGED}, {"tag": 2, "x": 0}),
        ({"oneOf": [STRING, INTEGER]}, 3),
        ({"allOf": [record(a=INTEGER), record(b=STRING)]}, {"a": 1, "b": ""}),
        ({"allOf": [record(o=record(a=INTEGER)), record(o=record(b=INTEGER))]},
         {"o": {"a": 1, "b": 2}}),
        (record(a=INTEGER) | {"anyOf": [record(b=STRING)]}, {"a": 1, "b": ""}),
        (DRAFT_7 | {"type": "array", "items": [STRING], "additionalItems": INTEGER}, ["a", 1]),
        (DRAFT_7 | record(a=INTEGER, b={"$ref": "#/properties/a"}), {"a": 1, "b": 2}),
        ({"$ref": "#/components/a~1b%20c", "components": {"a/b c": INTEGER}}, 1),
        ({"$id": "urn:tree", "type": "array", "items": {"$ref": "urn:tree"}}, [[], [[]]]),
        ({"type": "array", "items": {"$ref": "#"}}, [[]]),
        ({"$ref": "#n", "$defs": {"a": {"$anchor": "n"} | INTEGER, "unused": {"not": INTEGER}}}, 1),
        ({"type": "array", "uniqueItems": False, "items": INTEGER}, [1, 1]),
        ({"type": "integer", "format": "int32", "nullable": True, "x-order": 1}, 5),
        ({"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1}, -12345),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**40),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, -2.5),
        ({"type": "string", "format": "starts_with", "pattern": "^ab.*"}, "abc"),
        ({"type": "string", "format": "date"}, "2024-02-29"),
        ({"type": "string", "format": "date-time"}, "1999-12-31T23:59:59.5+01:00"),
        (record(**{"not": INTEGER, "title": STRING, "if": {"const": {"not": 1}}}),
         {"not": 1, "title": "", "if": {"not": 1}}),
    ],
)  # fmt: skip
def test_a_schema_as_other_tools_write_it(schema, example):
    assert admits(compiled(schema), json.dumps(example))
    assert_valid(schema, some_outputs(schema))


@pytest.mark.parametrize("pattern", _WITHOUT_LOOKAHEAD)
def test_what_stands_for_a_pattern_allows_no_more_than_it(pattern):
    texts = some_outputs(STRING | {"pattern": pattern}, 20)
    assert all(re.search(pattern, json.loads(text)) for text in texts)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (record(a=INTEGER), '{"a":1,"b":2}'),
        (record(a=INTEGER), '{"a":  1}'),
        (record(a=INTEGER), '{\n\n"a":1}'),
        (record(a=INTEGER), "{\n" + 41 * " " + '"a":1}'),
        (record(a=INTEGER), '{"a":1} '),
        (STRING | {"format": "date"}, '"2023-02-29"'),
        (STRING | {"format": "date"}, '"1900-02-29"'),
        # llguidance alone ignores a keyword that the named draft does not have.
        (DRAFT_7 | {"type": "array", "prefixItems": [INTEGER]}, '["a"]'),
        ({"type": "array", "prefixItems": [INTEGER], "additionalItems": False}, '["a"]'),
    ],
)
def test_a_text_that_is_not_allowed(schema, text):
    assert not admits(compiled(schema), text)


def test_json_may_be_indented_and_a_schema_saved_with_a_byte_order_mark():
    schema = "\N{BYTE ORDER MARK}" + json.dumps(record(a=record(b=INTEGER)), indent=1)
    assert admits(compiled(schema.replace("\n", "\r\n")), json.dumps({"a": {"b": 1}}, indent=4))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "is not valid JSON"),
        ('{"minimum": NaN}', "is not valid JSON"),
        ("[]", "must be a JSON object"),
        ("[" * 100_000, "nested too deeply"),
        (nested(51), "more than 50 schemas deep"),
        (record(a={"type": "array", "uniqueItems": True}), "uniqueItems at #/properties/a"),
        ({"not": STRING}, "uses not"),
        ({"not": {}}, "allows no value"),
        ({"if": STRING, "then": {"maxLength": 1}}, "uses if"),
        ({"contains": {}}, "uses contains"),
        (DRAFT_7 | {"dependentRequired": {"a": ["b"]}}, "uses dependentRequired"),
        ({"dependencies": {"a": ["b"]}}, "uses dependencies"),
        ({"unevaluatedProperties": False}, "uses unevaluatedProperties"),
        ({"propertyNames": {"maxLength": 3}}, "uses propertyNames"),
        ({"type": "object", "minProperties": 2}, "uses minProperties"),
        ({"$ref": "#/x/y", "x": {"y": {"uniqueItems": True}}}, "uniqueItems at #/x/y"),
        ({"x-guidance": {"lenient": True}}, "uses x-guidance"),
        (STRING | {"format": "isbn"}, "format 'isbn'"),
        (STRING | {"pattern": "^(?=a)"}, "look-around"),
        ({"oneOf": [record(a=INTEGER), {"properties": {"b": INTEGER}}]}, "Use anyOf"),
        ({"$ref": "other.json"}, "refers to other.json"),
        ({"$ref": "#/$defs/gone"}, "refers to #/$defs/gone"),
        ({"$ref": "#"}, "no token can come next"),
        ({"enum": [1, 2**53 + 1]}, "past 2^53 at #/enum"),
        ({"type": "text"}, "Invalid type: text"),
        ({"properties": {"a": "string"}}, "must have a schema at #/properties/a"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"const": "\ud800"}, "lone surrogate"),
        ({"enum": [f"{n:0100}" for n in range(6000)]}, "the limit is 524288"),
    ],
    ids=lambda value: str(value)[:40].encode(errors="replace").decode(),
)
def test_a_refusal_names_its_cause(schema, cause):
    with pytest.raises(Refusal) as refusal:
        compiled(schema)
    assert cause in refusal.value.args[1]


def test_a_damaged_schema_is_compiled_or_refused_and_nothing_else():
    rng = random.Random(0)
    junk = [None, True, 3, -1.5, "x", "#", [], [1], ["a"], [{}], {}, {"a": 1}, {"$ref": "#"}]
    keys = [
        "type",
        "oneOf",
        "allOf",
        "$ref",
        "enum",
        "required",
        "format",
        "propertyNames",
        "items",
    ]
    for seed in range(600):
        objects = []
        schema = json.loads(
            json.dumps(random_schema(seed)), object_hook=lambda o, seen=objects: seen.append(o) or o
        )
        for victim in rng.choices(objects, k=2):
            victim[rng.choice([*victim, rng.choice(keys)])] = rng.choice(junk)
        try:
            compiled(schema)
        except Refusal as refusal:
            assert refusal.args[0] == "field"
