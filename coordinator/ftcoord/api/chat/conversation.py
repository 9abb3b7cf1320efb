"""A conversation, and the form in which chat templates expect it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ftcoord.api.json_text import parse_json
from ftcoord.api.statuses import InvalidField
from ftcoord.engine.events import ToolCall

_TOOL_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    functions: Sequence[Mapping[str, Any]]  # name, and perhaps description, parameters and strict
    template_kwargs: Mapping[str, Any]
    sent_bytes: int
    tool_choice: str = "auto"  # or "none", or "required"
    tool_name: str = ""  # the one tool that must be called
    only_offered: bool = False  # others were withheld, so a call of any other name is no call
    parallel_calls: bool = True  # False: a reply makes at most one call
    continue_final_message: bool = False  # the reply goes on from the assistant's last message
    reasoning_effort: str = ""  # "none" turns thinking off, where the template can
    thinking: bool | None = None  # None: as the template or `reasoning_effort` has it

    @property
    def size(self) -> int:
        """Roughly the characters of the prompt, with a thousand for the template."""
        return self.sent_bytes + 1000

    @property
    def offered(self) -> Sequence[Mapping[str, Any]]:
        return () if self.tool_choice == "none" else self.functions

    @property
    def must_call(self) -> bool:
        return self.tool_choice == "required" or bool(self.tool_name)

    def check(self) -> None:
        if not self.messages:
            raise InvalidField("messages", "is empty")
        for index, message in enumerate(self.messages):
            if not message.role:
                problem = "is empty: give system, user, assistant or tool"
                raise InvalidField(f"messages[{index}].role", problem)
        names = [function["name"] for function in self.functions]
        if not all(name and name.isprintable() for name in names):
            raise InvalidField("tools", "holds a function whose name is empty or not printable")
        if self.tool_choice not in _TOOL_CHOICES:
            raise InvalidField("tool_choice", f"must be one of {', '.join(_TOOL_CHOICES)}")
        if self.tool_name and self.tool_choice == "none":
            raise InvalidField("tool_name", "cannot be called, since tool_choice is none")
        if self.tool_name and self.tool_name not in names:
            raise InvalidField("tool_name", f"names {self.tool_name[:200]!r}, which no tool has")
        if self.must_call and not names:
            raise InvalidField("tool_choice", "requires a call, but there are no tools")
        last = self.messages[-1]
        if self.continue_final_message and (last.role != "assistant" or last.tool_calls):
            problem = "needs the last message to be the assistant's, with no calls"
            raise InvalidField("continue_final_message", problem)

    def template_messages(self) -> list[dict[str, Any]]:
        messages = []
        called: dict[str, str] = {}
        for message in self.messages:
            called |= {call.id: call.name for call in message.tool_calls}
            tool = called.get(message.tool_call_id) if message.role == "tool" else None
            extras = {
                "reasoning_content": message.reasoning,
                "tool_call_id": message.tool_call_id,
                "name": message.name or tool,
                "tool_calls": list(map(_template_call, message.tool_calls)),
            }
            # OpenAI renamed this role, and most templates know only the old name.
            role = "system" if message.role == "developer" else message.role
            # Templates ask whether a key is there, so an empty one must not be.
            present = {key: value for key, value in extras.items() if value}
            messages.append({"role": role, "content": message.content, **present})
        return messages

    def template_tools(self) -> list[dict[str, Any]]:
        shown = ({k: v for k, v in function.items() if k != "strict"} for function in self.offered)
        return [{"type": "function", "function": function} for function in shown]

    def template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        thinking = self.thinking
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            if thinking is None:
                thinking = self.reasoning_effort != "none"
        given = self.template_kwargs
        if thinking is not None and not given.keys() & {"enable_thinking", "thinking"}:
            variables |= {"enable_thinking": thinking, "thinking": thinking}  # DeepSeek's name
        return {**variables, **given}


def _template_call(call: ToolCall) -> dict[str, Any]:
    """Templates want the arguments as an object, whatever a model once wrote for them."""
    try:
        arguments = parse_json(call.arguments.strip() or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()
    except (InvalidField, UnicodeEncodeError, RecursionError):
        arguments = {"invalid_json": call.arguments}
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
