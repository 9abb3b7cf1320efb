"""A checkpoint's chat template, rendered in a sandbox that offers what transformers' does.

Importing transformers' own renderer would add 0.6 s of CPU time to the 1 s that the coordinator's
imports take (transformers 5.27). This sandbox is also the stricter: see `_Namespace`.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ftcoord.errors import InvalidArgument

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

_CUT = "FTCLUSTER_CONTINUES_HERE"


class ChatTemplate:
    """`variants` has the `default` template, and perhaps another for `tool_use`."""

    def __init__(self, variants: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.source = "\n".join(variants.values())
        self._special_tokens = special_tokens
        self._default = _SANDBOX.from_string(variants["default"])
        self._for_tools = self._default
        if "tool_use" in variants:
            self._for_tools = _SANDBOX.from_string(variants["tool_use"])

    def render(
        self,
        messages: list[Message],
        tools: Tools,
        variables: Mapping[str, Any],
        continuing: bool = False,
    ) -> str:
        """The prompt for the assistant's next message, or for `continuing` the last one."""
        if not continuing:
            return self._render(messages, tools, variables, add_generation_prompt=True)
        *earlier, last = messages
        marked = [*earlier, last | {"content": f"{last['content']}{_CUT} "}]
        whole = self._render(marked, tools, variables, add_generation_prompt=False)
        text, found, rest = whole.rpartition(_CUT)
        if not found:
            raise InvalidArgument("the chat template drops the message that is to be continued")
        return text if rest.startswith(" ") else text.rstrip()  # as the template would trim it

    def _render(
        self,
        messages: list[Message],
        tools: Tools,
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> str:
        given = {
            "messages": [_for_templates(message) for message in messages],
            "tools": tools or None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            **self._special_tokens,
        }
        # The last two are arguments of transformers, which a client would expect to take effect.
        reserved = {*given, *_SANDBOX.globals, "chat_template", "continue_final_message"}
        if taken := sorted(variables.keys() & reserved):
            raise InvalidArgument(f"chat_template_kwargs cannot set {taken[0]}")
        try:
            return (self._for_tools if tools else self._default).render({**given, **variables})
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidArgument(f"the chat template refused the messages: {error}") from None


def _for_templates(message: Message) -> Message:
    """They expect a missing key where OpenAI's clients send null. gpt-oss's reads `thinking`."""
    message = {key: value for key, value in message.items() if value is not None}
    if "reasoning_content" in message:
        message.setdefault("thinking", message["reasoning_content"])
    return message


class _GenerationTag(Extension):
    """Marks the assistant's words for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """The sandbox stops a template from reading private attributes, but not from setting them."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a template cannot set {name}")
        super().__setitem__(name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    layout: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(
    dict=lambda *pairs, **named: dict(*pairs, **named),  # the class would offer its methods
    namespace=_Namespace,
    raise_exception=_refuse,
    strftime_now=lambda layout: datetime.now().strftime(layout),
)
