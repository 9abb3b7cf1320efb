"""The body of a request for a message, and the RequestParams that it stands for."""
# ruff: noqa: RUF012  (pydantic copies a default)

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ftcoord.api import limits
from ftcoord.api.bodies import Body, Json, List, Part, function, text_parts
from ftcoord.api.chat import Chat, Message, ToolCall
from ftcoord.api.constraints import Constraint
from ftcoord.api.generation_body import CHAT_ONLY, GenerationBody
from ftcoord.api.params import RequestParams
from ftcoord.api.statuses import InvalidField

# A reference is how a client's tool search names what it found. Every tool sent is offered anyway.
Content = Annotated[str, text_parts({"text": "text", "tool_reference": "tool_name"})]

# Claude Code starts its system prompt with this line. It varies, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Block(Part):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool | None = None


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_BLOCKS_OF_ROLE = {
    "system": {"text"},
    "user": {"text", "tool_result"},
    "assistant": {"text", "thinking", "redacted_thinking", "tool_use"},
}


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[List[Block], BeforeValidator(_as_blocks)]

    def messages(self, where: str) -> Iterator[Message]:
        for index, block in enumerate(self.content):
            if block.type not in _BLOCKS_OF_ROLE[self.role]:
                problem = f"cannot be {block.type} where the role is {self.role}"
                raise InvalidField(f"{where}.content[{index}].type", problem)
        if self.role == "assistant":
            yield self._reply()
            return
        for kind, blocks in groupby(self.content, lambda block: block.type):
            if kind == "text":
                yield Message(self.role, "\n".join(block.text for block in blocks))
            else:
                yield from map(_tool_result, blocks)

    def _reply(self) -> Message:
        calls = [
            ToolCall(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            for block in self.content
            if block.type == "tool_use"
        ]
        return Message(
            "assistant",
            "\n".join(block.text for block in self.content if block.text),
            reasoning="\n".join(block.thinking for block in self.content if block.thinking),
            tool_calls=calls,
        )


def _tool_result(block: Block) -> Message:
    # No chat template has a place for the flag.
    content = f"Error: {block.content}" if block.is_error else block.content
    return Message("tool", content, tool_call_id=block.tool_use_id)


class Tool(Part):
    type: Literal["custom"] | None = None  # the other kinds are run or defined by Anthropic
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Part):
    type: str = "disabled"
    display: str | None = None

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"

    @property
    def is_shown(self) -> bool:
        return self.is_on and self.display != "omitted"


class Format(Part):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Part):
    effort: str | None = None
    format: Format | None = None


class CountBody(Body):
    """All that shapes the prompt."""

    unsupported: ClassVar[Json] = {
        **CHAT_ONLY,
        "compaction": None,
        "container": None,
        "mcp_servers": [],
        "parallel_tool_calls": True,
        "resumption": None,
        "thread": None,
    }

    system: Content = ""
    messages: Annotated[List[Turn], Field(max_length=limits.MAX_MESSAGES)]
    tools: Annotated[List[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: Json = {}

    def chat(self) -> Chat:
        system = _BILLING_LINE.sub("", self.system)
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(self.messages):
            messages += turn.messages(f"messages[{index}]")
        if messages and messages[-1] == Message("assistant", ""):
            messages.pop()
        last, choice = messages[-1] if messages else None, self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise InvalidField("tool_choice.name", "is missing")
        if choice.name and choice.type != "tool":
            raise InvalidField("tool_choice.type", "must be tool, to give a name")
        return Chat(
            messages,
            [function(t.name, t.description, t.input_schema, t.strict) for t in self.tools],
            self.chat_template_kwargs,
            self._sent_bytes,
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            tool_name=choice.name if choice.type == "tool" else "",
            parallel_calls=not choice.disable_parallel_tool_use,
            continue_final_message=bool(last and last.role == "assistant"),
            reasoning_effort=self.output_config.effort or "",
            thinking=self.thinking.is_on,
        )


class MessagesBody(CountBody, GenerationBody):
    max_tokens: int
    stop_sequences: List[str] = []
    output_format: Format | None = None  # the beta's name for output_config.format

    def params(self) -> RequestParams:
        names = {
            "max_new_tokens": "max_tokens",
            "stop": "stop_sequences",
            "continue_final_message": "messages",
        }
        for index in range(len(self.tools)):
            names[f"tools[{index}].parameters"] = f"tools[{index}].input_schema"
        settings = self.settings(self._format(), **names)
        settings["stop"] = [*self.stop_sequences, *self.stop]
        return RequestParams(self.chat(), max_new_tokens=self.max_tokens, **settings)

    def _format(self) -> Constraint | None:
        if given := self.output_config.format:
            return Constraint("json_schema", given.schema_, "output_config.format.schema")
        if given := self.output_format:
            return Constraint("json_schema", given.schema_, "output_format.schema")
        return None
