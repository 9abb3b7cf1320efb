"""Splits a chat model's text, as it streams, into reasoning, answer and tool calls.

    reasoning   <think> ... </think>, at the start. The prompt may already have opened it.
    Qwen calls  <tool_call> {"name": ..., "arguments": {...}} </tool_call>, anywhere
    Llama 3     {"name": ..., "parameters": {...}} as the whole answer; several are joined by ";"

The parts do not depend on how the text was cut into pieces. What only looks like a call stays in
the answer.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ftcoord.api.chat import ToolCall

THINK, END_THINK = "<think>", "</think>"
_CALL, _END_CALL = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_BETWEEN_CALLS = re.compile(r"[\s;]*")


@dataclass
class Reply:
    """What is new."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Each state takes what it can from the held text, and may hand over to another."""

    def __init__(self, tools: Collection[str], thinking: bool) -> None:
        self._tools = tools
        self._held = ""
        self._trim = thinking  # whitespace after a marker belongs to no part
        self._state: Callable[[Reply, bool], None] = self._thought if thinking else self._start

    def feed(self, text: str, last: bool) -> Reply:
        self._held += text
        reply, state = Reply(), None
        while state != self._state:
            state = self._state
            if self._trim:
                self._held = self._held.lstrip()
                self._trim = not self._held
            state(reply, last)
        return reply

    def _start(self, reply: Reply, last: bool) -> None:
        head = self._held.lstrip()
        if head.startswith(THINK):
            self._pass(THINK, self._thought)
        elif last or not THINK.startswith(head):
            self._state = self._answer_start

    def _thought(self, reply: Reply, last: bool) -> None:
        reply.reasoning += self._take_until(END_THINK, last)
        if END_THINK in self._held:
            self._pass(END_THINK, self._answer_start)

    def _answer_start(self, reply: Reply, last: bool) -> None:
        head = self._held.lstrip()
        if not self._tools:
            self._state = self._plain_answer
        elif head.startswith(("{", _PYTHON_TAG)):
            self._state = self._bare_calls
        elif last or not _PYTHON_TAG.startswith(head):
            self._state = self._answer

    def _plain_answer(self, reply: Reply, last: bool) -> None:
        reply.text += self._held
        self._held = ""

    def _bare_calls(self, reply: Reply, last: bool) -> None:
        if not last:
            return
        calls = _parse_calls(self._held.lstrip().removeprefix(_PYTHON_TAG))
        # With no tags, only the name tells a call from an answer in JSON.
        if calls and all(call.name in self._tools for call in calls):
            reply.tool_calls += calls
            self._held = ""
        self._state = self._answer

    def _answer(self, reply: Reply, last: bool) -> None:
        reply.text += self._take_until(_CALL, last)
        if _CALL in self._held:
            self._state = self._tagged_call

    def _tagged_call(self, reply: Reply, last: bool) -> None:
        block, end, rest = self._held.partition(_END_CALL)
        if not (end or last):
            return
        if calls := _parse_calls(block.partition(_CALL)[2]):
            reply.tool_calls += calls
            self._trim = True
        else:
            reply.text += block + end
        self._held, self._state = rest, self._answer

    def _pass(self, marker: str, state: Callable[[Reply, bool], None]) -> None:
        self._held = self._held.partition(marker)[2]
        self._trim, self._state = True, state

    def _take_until(self, marker: str, last: bool) -> str:
        """Take the text that is certainly neither the marker nor the whitespace before it."""
        held = self._held
        end = held.find(marker)
        if end < 0:
            if last:
                self._held = ""
                return held
            end = held.rfind("<")  # a marker has only one, at its start
            if end < 0 or not marker.startswith(held[end:]):
                end = len(held)
        taken = held[:end].rstrip()
        self._held = held[len(taken) :]
        return taken


def _parse_calls(text: str) -> list[ToolCall]:
    """The calls in a run of JSON objects or lists of them. None, unless that is all there is."""
    values, decoder, text = [], json.JSONDecoder(), text.strip()
    try:
        while text:
            value, end = decoder.raw_decode(text)
            values += value if isinstance(value, list) else [value]
            text = _BETWEEN_CALLS.sub("", text[end:], count=1)
        return [_call(value) for value in values]
    except (ValueError, RecursionError):
        return []


def _call(value: object) -> ToolCall:
    if not isinstance(value, dict):
        raise ValueError("not an object")
    name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)):
        raise ValueError("not a call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()  # an escape may have spelled half of a surrogate pair
    return ToolCall(f"call_{secrets.token_hex(12)}", name, text)
