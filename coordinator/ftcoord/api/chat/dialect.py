"""Finds out from a model's chat template which formats the model writes."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

from ftcoord.api.chat.formats import (
    CALL_FORMATS,
    HERMES,
    THINK,
    THOUGHT_FORMATS,
    CallFormat,
    ThoughtFormat,
)
from ftcoord.checkpoints import Tokenizer
from ftcoord.errors import InvalidArgument

Format = TypeVar("Format", CallFormat, ThoughtFormat)

_NAME, _ID = "sample_tool", "sampleid1"
_CITY = {"type": "string", "description": "Where"}
_FUNCTION = {
    "name": _NAME,
    "description": "A sample",
    "parameters": {"type": "object", "properties": {"city": _CITY}, "required": ["city"]},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"city": "Oslo"}}}
_QUESTION = {"role": "user", "content": "Hello"}
_ROUND: list[dict[str, Any]] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Rain", "tool_call_id": _ID, "name": _NAME},
]
_LONGEST_REMEMBERED = 1024  # characters of a request's variables


@dataclass(frozen=True)
class Dialect:
    calls: CallFormat
    thought: ThoughtFormat
    reasons: bool  # the template knows of reasoning
    lists_tools: bool  # it shows the model the tools
    knows_tools: bool  # it does that, or has a format for calls


def dialect_of(tokenizer: Tokenizer, variables: Mapping[str, Any]) -> Dialect:
    text = json.dumps(variables)
    if len(text) > _LONGEST_REMEMBERED:
        return _dialect(tokenizer, text)
    return _remembered(tokenizer, text)


def _dialect(tokenizer: Tokenizer, variables: str) -> Dialect:
    def sample(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> str:
        try:
            return tokenizer.render_chat(messages, tools, json.loads(variables))
        except InvalidArgument:
            return ""

    # A template may put a mark together from pieces, or hold one that a sample does not bring out.
    evidence = tokenizer.template_source + sample(_ROUND, _TOOLS)
    prompt = sample([_QUESTION], None)
    calls = _first(CALL_FORMATS.values(), evidence)
    thoughts = [t for t in THOUGHT_FORMATS.values() if not t.on_request or _first([t], prompt)]
    thought = _first(thoughts, evidence)
    lists_tools = _NAME in sample([_QUESTION], _TOOLS)
    return Dialect(
        calls=calls or HERMES,
        thought=thought or THINK,
        reasons=thought is not None,
        lists_tools=lists_tools,
        knows_tools=lists_tools or calls is not None,
    )


_remembered = lru_cache(maxsize=64)(_dialect)


def _first(formats: Iterable[Format], text: str) -> Format | None:
    return next((each for each in formats if all(sign in text for sign in each.signs)), None)
