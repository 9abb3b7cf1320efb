"""The body of a request for a response, and the RequestParams that it stands for."""
# ruff: noqa: RUF012  (pydantic copies a default)

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ftcoord.api import limits
from ftcoord.api.bodies import Json, List, Part, check_neutral, text_parts
from ftcoord.api.chat import Chat, Message, ToolCall
from ftcoord.api.constraints import ANY_OBJECT, Constraint
from ftcoord.api.generation_body import CHAT_ONLY, GenerationBody
from ftcoord.api.params import RequestParams
from ftcoord.api.responses import tools
from ftcoord.api.responses.tools import Offered, ToolOrNamespace
from ftcoord.api.statuses import InvalidField

_TEXT_KINDS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
Content = Annotated[str, text_parts(dict.fromkeys(_TEXT_KINDS, "text") | {"refusal": "refusal"})]
# Characters of one setting. Several of a stream's events repeat it, and are written on the loop.
_MOST_ECHOED = 1 << 17
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class Item(Part):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: str = ""
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: Content = ""

    @property
    def is_the_models(self) -> bool:
        return self.role == "assistant" or self.type == "reasoning" or self.type.endswith("_call")

    def message(self) -> Message:
        if self.type == "message":
            return Message(self.role, self.content)
        return Message("tool", self.output, tool_call_id=self.call_id)

    def call(self) -> ToolCall:
        is_custom = self.type == "custom_tool_call"
        arguments = tools.arguments_of_input(self.input) if is_custom else self.arguments
        return ToolCall(self.call_id, tools.flat_name(self.namespace, self.name or ""), arguments)


def _reply(items: Sequence[Item]) -> Message:
    """The items that the model wrote in one turn."""
    thoughts = (item.content or item.summary for item in items if item.type == "reasoning")
    return Message(
        "assistant",
        "\n".join(item.content for item in items if item.type == "message" and item.content),
        reasoning="\n".join(filter(None, thoughts)),
        tool_calls=[item.call() for item in items if item.type.endswith("_call")],
    )


def _is_small(value: object) -> bool:
    """It reads no further than the limit."""
    sizes = accumulate(map(len, json.JSONEncoder(ensure_ascii=False).iterencode(value)))
    try:
        return all(size <= _MOST_ECHOED for size in sizes)
    except RecursionError:
        return False


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class NamedTool(Part):
    name: str
    namespace: str | None = None


class ToolChoice(Part):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"  # among the allowed `tools`
    tools: List[NamedTool] = []


class Format(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json | None = Field(None, alias="schema")


class TextConfig(Part):
    format: Format | None = None
    verbosity: str | None = None


class ReasoningConfig(Part):
    effort: str | None = None


class ResponsesBody(GenerationBody):
    unsupported: ClassVar[Json] = {
        **CHAT_ONLY,
        "background": False,
        "context_management": [],
        "conversation": None,
        "max_tokens": None,
        "moderation": None,
        "previous_response_id": None,
        "prompt": None,
        "truncation": "disabled",
    }

    instructions: str | None = None
    input: Annotated[List[Item], Field(max_length=limits.MAX_MESSAGES), BeforeValidator(_as_items)]
    tools: Annotated[List[ToolOrNamespace], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v)
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    max_output_tokens: int | None = None
    include: List[str] = []
    chat_template_kwargs: Json = {}

    def params(self) -> RequestParams:
        check_neutral("text.verbosity", self.text.verbosity, "medium")
        if "message.output_text.logprobs" in self.include:
            raise InvalidField("include", "cannot give logprobs: use /v1/chat/completions")
        offered, choice = self.tool_set(), self.tool_choice
        is_named = choice.type in ("function", "custom")
        if is_named and not choice.name:
            raise InvalidField("tool_choice.name", "is missing")
        mode = choice.mode if choice.type == "allowed_tools" else choice.type
        chat = Chat(
            list(self._messages()),
            [entry.tool.function(name) for name, entry in offered.items()],
            self.chat_template_kwargs,
            self._sent_bytes,
            tool_choice="required" if is_named else mode,
            tool_name=tools.flat_name(choice.namespace, choice.name) if is_named else "",
            only_offered=choice.type == "allowed_tools",
            parallel_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort or "",
        )
        names = {"max_new_tokens": "max_output_tokens", "messages": "input"}
        for index, entry in enumerate(offered.values()):
            names[f"tools[{index}].parameters"] = f"{entry.where}.parameters"
        settings = self.settings(self._format(), **names)
        return RequestParams(chat, max_new_tokens=self.max_output_tokens, **settings)

    def echoed(self) -> Json:
        """The settings that a response repeats, as the client wrote them."""
        given = {name: self._given[name] for name in _ECHOED.keys() & self._given.keys()}
        return _ECHOED | {name: value for name, value in given.items() if _is_small(value)}

    def tool_set(self) -> dict[str, Offered]:
        """The tools that the model may call."""
        offered = tools.offered(self.tools)
        if self.tool_choice.type != "allowed_tools":
            return offered
        allowed = {tools.flat_name(tool.namespace, tool.name) for tool in self.tool_choice.tools}
        if unknown := allowed - offered.keys():
            raise InvalidField("tool_choice", f"allows {min(unknown)!r}, which is not in tools")
        return {name: entry for name, entry in offered.items() if name in allowed}

    def _messages(self) -> Iterator[Message]:
        for index, item in enumerate(self.input):
            if item.type == "message" and not item.role:
                raise InvalidField(f"input[{index}].role", "is missing")
        if self.instructions:
            yield Message("system", self.instructions)
        for is_the_models, items in groupby(self.input, lambda item: item.is_the_models):
            if is_the_models:
                yield _reply(list(items))
            else:
                yield from (item.message() for item in items)

    def _format(self) -> Constraint | None:
        given = self.text.format
        if given is None:
            return None
        if given.type == "text":
            if given.schema_ is not None:
                raise InvalidField("text.format.type", "must be json_schema, to give a schema")
            return None
        if given.type == "json_object":
            return Constraint("json_schema", ANY_OBJECT, "text.format")
        if given.schema_ is None:
            raise InvalidField("text.format.schema", "is missing")
        return Constraint("json_schema", given.schema_, "text.format.schema")
