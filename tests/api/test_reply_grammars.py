"""Whatever a model can write under a chat's grammar parses into what the request asked for."""

import asyncio
import json
import random
import re
from types import SimpleNamespace

import jsonschema
import pytest

from ftcluster.matching import trouble
from ftcluster.steps import SampledToken
from ftcoord.api.chat import Chat, Message
from ftcoord.api.chat.prompt import prompt_of
from ftcoord.api.chat.reply import Reply
from ftcoord.api.constraints import Constraint, Refusal
from ftcoord.api.grammar_check import Job, compile_job
from ftcoord.api.grammars import GrammarCompiler
from ftcoord.api.statuses import InvalidField
from ftcoord.checkpoints.tokenizers.vocabulary import vocabulary_of
from ftcoord.engine.events import Reasoning, ToolCall, text_of
from ftcoord.engine.output import Output
from ftcoord.engine.request import Request, Update
from tests.api.families import CITY, FAMILIES, PLAIN, byte_tokenizer, tokenizer_of

END = 256
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "array"}},
    "required": ["city"],
    "additionalProperties": False,
}
SCHEMAS = {
    "weather": WEATHER,
    "weather_now": {
        "properties": {
            "unit": {"$ref": "#/$defs/unit"},
            "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "hour": {"type": "integer", "minimum": 0, "maximum": 23},
            "at": {"properties": {"x": {"type": "boolean"}}, "type": "object", "required": ["x"]},
        },
        "required": ["zip", "note"],
        "$defs": {"unit": {"enum": ["1", "true", "a b"]}},
    },
    "either one": {"anyOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, WEATHER]},
    "copy": {"properties": {"a": {"type": "null"}, "b": {"$ref": "#/properties/a"}}},
    "time": {"properties": {}, "additionalProperties": False},
}
STRICT = [{"name": name, "parameters": each, "strict": True} for name, each in SCHEMAS.items()]
UNSUPPORTED = {"name": "weather", "parameters": WEATHER | {"not": {"required": ["x"]}}}
DIGITS = Constraint("regex", " [0-9]{3}", "regex")

every_family = pytest.mark.parametrize("name", FAMILIES)


class Model(GrammarCompiler):
    """Compiles in this process, and writes by the masks alone."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary_of(tokenizer, tokenizer.size, frozenset([END]))
        spec = SimpleNamespace(vocab_size=tokenizer.size)
        checkpoint = SimpleNamespace(tokenizer=tokenizer, spec=spec, end_ids=frozenset([END]))
        super().__init__(SimpleNamespace(checkpoint=checkpoint))

    async def compile_lark(self, lark, named, field):
        try:
            return compile_job(Job(lark, named, field), self.vocabulary)
        except Refusal as refusal:
            raise InvalidField(*refusal.args) from None

    def ask(self, tools=STRICT, constraint=None, **settings):
        chat = Chat([Message("user", "Hi")], tools, {}, 0, **settings)
        prompt = prompt_of(chat, self.tokenizer, lambda *_: None)
        request = Request("", prompt.ids, end_ids=frozenset([END]))
        reply = Reply(chat, prompt, constraint)
        self.request = asyncio.run(reply.attach(request, self.tokenizer, self))
        self.matcher = self.vocabulary.matcher(self.request.grammar)
        return self

    def allows(self, text):
        matcher = self.matcher.deep_copy()
        return matcher.consume_tokens(self.tokenizer.encode(text)) and matcher.is_accepting()

    def babble(self, draw, start, phrases):
        """Random tokens and phrases. Marks are common, so that strings and thoughts end."""
        matcher, tokens = self.matcher.deep_copy(), self.tokenizer.encode(start)
        assert matcher.consume_tokens(tokens)
        phrases = [self.tokenizer.encode(phrase) for phrase in phrases]
        while True:
            mask = int.from_bytes(matcher.compute_bitmask(), "little")
            assert not trouble(matcher), self.tokenizer.decode(tokens, False)
            allowed = [token for token in range(self.tokenizer.size) if mask >> token & 1]
            if matcher.is_accepting() and (not allowed or draw.random() < 0.2):
                return tokens
            fitting = [ids for ids in phrases if matcher.validate_tokens(ids) == len(ids)]
            ids = (
                draw.choice(fitting) if fitting and draw.random() < 0.7 else [draw.choice(allowed)]
            )
            assert matcher.consume_tokens(ids)
            tokens += ids

    def read(self, tokens):
        output, update = Output(self.request), Update(0)
        for token in [*tokens, END]:
            output.add(SampledToken(token, 0.0), 1 << 20, update)
        calls = [event for event in update.events if isinstance(event, ToolCall)]
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
        return text_of(update.events, Reasoning), update.text, calls


def phrases_of(family):
    marks = re.findall(r"<[^<>]+>|\[[/A-Z_]+\]", family.call + "".join(family.thought))
    return [*sorted(set(marks)), *'"}]\n', "null", *SCHEMAS]


@every_family
def test_the_grammar_allows_what_the_family_writes(name):
    family = FAMILIES[name]
    model, call = Model(tokenizer_of(family)), family.call.replace(CITY, "Paris")
    call = call.replace("[1,true]", "[1, true]")
    thought, answer = "Hm <b>".join(family.thought), f"{family.answer} 123"
    wrong = call.replace("city", "town")

    model.ask(tool_choice="required")
    assert model.allows(call) and model.allows(thought + call)
    assert not any(map(model.allows, [answer, thought, wrong, ""]))
    model.ask()
    assert all(map(model.allows, [call, thought + call, answer, thought + answer]))
    assert not model.allows(wrong)
    assert model.allows(f"One moment.\n{call}") or family.answer
    model.ask(constraint=DIGITS)
    assert all(map(model.allows, [call, thought + call, answer, thought + answer]))
    assert not model.allows(answer + "4")
    assert model.read(model.tokenizer.encode(thought + answer)) == ("Hm <b>", " 123", [])
    assert not model.allows("\n" + thought + answer)  # a stray line break must not start a thought
    assert not model.ask(tool_name="time").allows(call)


@every_family
def test_whatever_the_grammar_allows_is_read_as_it_was_meant(name):
    family, draw = FAMILIES[name], random.Random(name)
    model, phrases = Model(tokenizer_of(family)), phrases_of(family)

    def replies(count, start="", **settings):
        model.ask(**settings)
        return [model.read(model.babble(draw, start, phrases)) for _ in range(count)]

    forced = replies(15, tool_choice="required")
    assert all(calls and not text for _, text, calls in forced)
    assert len({call.name for _, _, calls in forced for call in calls}) > 2
    for _, text, calls in replies(3, family.thought[0], tool_name="weather_now"):
        assert (text, [call.name for call in calls]) == ("", ["weather_now"])
    for _, text, calls in replies(6, constraint=DIGITS):
        assert bool(calls) != bool(re.fullmatch(DIGITS.value, text))
    opening = family.call.partition("city")[0].rstrip('"')
    for start in ("", opening):  # `read` checks each call against its schema
        assert all(calls or not start for _, _, calls in replies(4, start))


def test_granite_s_habit_of_another_mark_is_held_and_read_too():
    family = FAMILIES["granite-3"]
    call = family.call.replace("<|tool_call|>", "<tool_call>")
    model = Model(tokenizer_of(family))
    for constraint in (None, DIGITS):
        assert model.ask(constraint=constraint).allows(call)
        assert not model.allows(call.replace("city", "town"))
        assert len(model.read(model.tokenizer.encode(call))[2]) == 1


def test_a_thought_that_the_prompt_opened_must_be_closed_and_one_that_it_closed_stays_so():
    template = PLAIN + "<think>{% if enable_thinking is false %}</think>{% endif %}"
    model = Model(byte_tokenizer(template))
    model.ask([], DIGITS)
    assert model.allows("hm</think>\n\n 123") and not model.allows(" 123")
    model.ask([], DIGITS, reasoning_effort="none")
    assert model.allows(" 123") and not model.allows("<think>hm</think>\n\n 123")


def test_a_model_that_does_not_reason_is_held_from_its_first_token():
    model = Model(byte_tokenizer(PLAIN)).ask([], Constraint("choices", ["<think>"], "choices"))
    assert model.read(model.tokenizer.encode("<think>")) == ("", "<think>", [])
    assert not model.allows("<think></think>\n\n<think>")


def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced():
    model = Model(byte_tokenizer(PLAIN))
    model.ask([STRICT[-1] | {"strict": False}, UNSUPPORTED], tool_choice="required")
    call = '<tool_call>\n{"name": "%s", "arguments": {"any": 1}}\n</tool_call>'
    assert model.allows(call % "weather") and not model.allows(call % "time")
    for parameters in (UNSUPPORTED["parameters"], {"type": "string"}):
        with pytest.raises(InvalidField, match=r"tools\[1\].parameters"):
            model.ask([STRICT[-1], {"name": "f", "parameters": parameters, "strict": True}])
