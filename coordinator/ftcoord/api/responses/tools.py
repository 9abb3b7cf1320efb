"""The Responses API's kinds of tools, as the plain functions that a chat template knows."""
# ruff: noqa: RUF012  (pydantic copies a default)

import json
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from ftcoord.api import limits
from ftcoord.api.bodies import Json, List, Part, function
from ftcoord.api.statuses import InvalidField

# A custom tool takes free text. To the model it is a function with that one argument.
_TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class InputFormat(Part):
    syntax: str = ""
    definition: str = ""


class Tool(Part):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool

    def function(self, name: str) -> Json:
        if self.type == "function":
            return function(name, self.description, self.parameters, self.strict)
        description = self.description or ""
        if self.format and self.format.definition:
            description += f"\nThe input follows this {self.format.syntax} grammar:\n"
            description += self.format.definition
        return function(name, description.strip(), _TEXT_INPUT, strict=True)


class ToolOrNamespace(Tool):
    tools: Annotated[List[Tool], Field(max_length=limits.MAX_TOOLS)] = []


class Offered(NamedTuple):
    tool: Tool
    namespace: str | None
    where: str  # in the body

    @property
    def kind(self) -> Literal["function_call", "custom_tool_call"]:
        return "function_call" if self.tool.type == "function" else "custom_tool_call"


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def offered(tools: Sequence[ToolOrNamespace]) -> dict[str, Offered]:
    """By the name that the model knows each under."""
    entries = []
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        if tool.type == "namespace":
            members = enumerate(tool.tools)
            entries += [Offered(t, tool.name, f"{where}.tools[{i}]") for i, t in members]
        elif not tool.type.startswith("web_search"):  # Codex offers it unasked, to any server
            entries.append(Offered(tool, None, where))

    by_name: dict[str, Offered] = {}
    for entry in entries:
        if entry.tool.type not in ("function", "custom"):
            problem = f"is {entry.tool.type!r}, but only tools that the client runs are supported"
            raise InvalidField(f"{entry.where}.type", problem)
        name = flat_name(entry.namespace, entry.tool.name)
        if by_name.setdefault(name, entry) is not entry:
            raise InvalidField(f"{entry.where}.name", f"repeats {name!r}")
    return by_name


def arguments_of_input(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def input_of_arguments(arguments: str) -> str:
    text = json.loads(arguments).get("input")
    return text if isinstance(text, str) else arguments
