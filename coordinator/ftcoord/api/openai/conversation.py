"""The messages and tools of a chat completion, and the Chat that they stand for."""
# ruff: noqa: RUF012  (pydantic copies a default)

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ftcoord.api import limits
from ftcoord.api.bodies import Body, Json, List, Part, function, text_parts
from ftcoord.api.chat import Chat, Message, ToolCall
from ftcoord.api.statuses import InvalidField


class CalledFunction(Part):
    name: str
    arguments: str = ""


class CalledTool(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Part):
    role: str
    content: Annotated[str, text_parts({"text": "text", "refusal": "refusal"})] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[List[CalledTool], Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: CalledFunction | None = None  # the older form of one call

    def neutral(self) -> Message:
        calls = list(self.tool_calls or ())
        if self.function_call and not calls:
            calls.append(CalledTool(function=self.function_call))
        return Message(
            role=self.role,
            content=self.content or self.refusal or "",
            reasoning=self.reasoning_content or self.reasoning or "",
            tool_calls=[
                ToolCall(call.id, call.function.name, call.function.arguments) for call in calls
            ],
            tool_call_id=self.tool_call_id or "",
            name=self.name or "",
        )


class Function(Part):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: List[Tool]


class ToolChoice(Part):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class Conversation(Body):
    """All that shapes the prompt."""

    messages: Annotated[List[ChatMessage], Field(max_length=limits.MAX_MESSAGES)] = []
    tools: Annotated[List[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda v: {"type": v} if isinstance(v, str) else v)
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def chat(self) -> Chat:
        if self.add_generation_prompt == self.continue_final_message:
            problem = "is not supported except as the opposite of continue_final_message"
            raise InvalidField("add_generation_prompt", problem)
        mode, name = self._choice()
        return Chat(
            [message.neutral() for message in self.messages],
            [function(**dict(tool.function)) for tool in self.allowed_tools().values()],
            self.chat_template_kwargs,
            self._sent_bytes,
            tool_choice=mode,
            tool_name=name,
            only_offered=self.tool_choice.type == "allowed_tools",
            parallel_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort,
        )

    def allowed_tools(self) -> dict[int, Tool]:
        """By their places in `tools`."""
        tools = dict(enumerate(self.tools))
        if (allowed := self.tool_choice.allowed_tools) is None:
            return tools
        names = {tool.function.name for tool in allowed.tools}
        if unknown := names - {tool.function.name for tool in self.tools}:
            raise InvalidField("tool_choice", f"allows {min(unknown)!r}, which is not in tools")
        return {index: tool for index, tool in tools.items() if tool.function.name in names}

    def _choice(self) -> tuple[str, str]:
        choice = self.tool_choice
        if choice.type in ("auto", "none", "required"):
            return choice.type, ""
        if choice.type == "function" and choice.function and choice.function.name:
            return "required", choice.function.name
        if choice.type == "allowed_tools" and choice.allowed_tools:
            return choice.allowed_tools.mode, ""
        raise InvalidField(f"tool_choice.{choice.type}", "is missing")
