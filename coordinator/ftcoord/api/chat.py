"""A conversation, and the form in which chat templates expect it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ftcoord.api.json_text import parse_json
from ftcoord.api.statuses import InvalidField
from ftcoord.engine.events import ToolCall

__all__ = ["Chat", "Message", "ToolCall"]


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""

    def for_template(self, where: str) -> dict[str, Any]:
        if not self.role:
            raise InvalidField(f"{where}.role", "is empty: give system, user, assistant or tool")
        extras = {
            "reasoning_content": self.reasoning,
            "tool_call_id": self.tool_call_id,
            "name": self.name,
            "tool_calls": [
                _call_for_template(call, f"{where}.tool_calls[{index}].arguments")
                for index, call in enumerate(self.tool_calls)
            ],
        }
        # Templates ask whether a key is there, so an empty one must not be.
        present = {key: value for key, value in extras.items() if value}
        return {"role": self.role, "content": self.content, **present}


def _call_for_template(call: ToolCall, where: str) -> dict[str, Any]:
    # Templates write the arguments out as JSON themselves, and would quote a string.
    function = {"name": call.name, "arguments": parse_json(call.arguments or "{}", where)}
    return {"id": call.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    functions: Sequence[
        Mapping[str, Any]
    ]  # each: name, and perhaps description, parameters, strict
    template_kwargs: Mapping[str, Any]
    sent_bytes: int
    tool_choice: str = "auto"  # or "none", or "required"
    tool_name: str = ""  # the one tool that must be called
    parallel_calls: bool = True  # False: a reply makes at most one call
    continue_final_message: bool = False  # the reply goes on from the assistant's last message
    reasoning_effort: str = ""  # "none" turns thinking off, where the template can
    thinking: bool | None = None  # None: as the template or `reasoning_effort` has it

    @property
    def size(self) -> int:
        """Roughly the characters of the prompt, with a thousand for the template."""
        return self.sent_bytes + 1000
