"""A chat through its model's template, so that every message leaves a trace in the prompt.

A template gets the messages as they are, if it can take them. To see whether it does, it is first
shown a copy in which each has a tag. If it raises or loses a tag, it gets the fewest `rewrites`
that mend that.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ftcoord.api.chat.conversation import Chat
from ftcoord.api.chat.dialect import Dialect, dialect_of
from ftcoord.api.chat.parser import Phase
from ftcoord.api.chat.rewrites import (
    Message,
    Rewrite,
    calls_as_text,
    results_as_user,
    rewrites_for,
    with_tools_listed,
)
from ftcoord.api.statuses import InvalidField
from ftcoord.checkpoints import Tokenizer
from ftcoord.errors import InvalidArgument

Check = Callable[[str, object], None]

_TAG = f"tag{secrets.token_hex(6)}n"
_TAGS = re.compile(rf"{_TAG}\d+c\d+e")
_BLANK_FUNCTION = {"description": "", "parameters": {}}
_BLANK_PARAMETERS = {"type": "object", "properties": {}}
_ENDING = 16  # tokens: enough to hold the mark that opens or closes a thought


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    dialect: Dialect
    phase: Phase  # where it leaves the model
    may_think: bool  # the model reasons, and the prompt has not closed its thought for it


def prompt_of(chat: Chat, tokenizer: Tokenizer, check: Check) -> Prompt:
    """`check` sees each field as the template will get it, and may refuse it."""
    chat.check()
    renderer = _Renderer(chat, tokenizer, check)
    ids, dialect = renderer.encode(), renderer.dialect
    opening, closing = dialect.thought.opening, dialect.thought.closing
    ending = tokenizer.decode(ids[-_ENDING:], skip_special_tokens=False).rstrip()
    phase: Phase = "thought" if ending.endswith(opening) else "start"
    if chat.continue_final_message and (begun := chat.messages[-1].content.strip()):
        phase = "thought" if begun.startswith(opening) and closing not in begun else "answer"
    may_think = dialect.reasons and phase == "start" and not ending.endswith(closing)
    return Prompt(ids, dialect, phase, may_think)


class _Renderer:
    def __init__(self, chat: Chat, tokenizer: Tokenizer, check: Check) -> None:
        self._tokenizer, self._continuing = tokenizer, chat.continue_final_message
        self._messages, self._tools = chat.template_messages(), chat.template_tools()
        self._variables = chat.template_variables()
        check("messages", self._messages)
        check("tools", self._tools)
        check("chat_template_kwargs", self._variables)
        self.dialect = dialect_of(tokenizer, self._variables)

    def encode(self) -> list[int]:
        messages, tools = self._prepared(self._messages), self._shown_tools()
        for rewrite in self._needed(tools):
            messages = rewrite(messages)
        return self._tokenizer.encode_chat(messages, tools, self._variables, self._continuing)

    def _prepared(self, messages: list[Message]) -> list[Message]:
        dialect = self.dialect
        if not dialect.knows_tools and (self._tools or any("tool_calls" in m for m in messages)):
            messages = results_as_user(calls_as_text(dialect.calls, messages))
        if self._tools and not dialect.lists_tools:
            messages = with_tools_listed(messages, self._tools, dialect.calls)
        return messages

    def _shown_tools(self) -> list[dict[str, Any]] | None:
        """Some templates fail on a function that has no description or no properties."""
        if not (self._tools and self.dialect.lists_tools):
            return None
        try:
            question = [{"role": "user", "content": "Hello"}]
            self._tokenizer.render_chat(question, self._tools, self._variables)
        except InvalidArgument:
            functions = [_BLANK_FUNCTION | tool["function"] for tool in self._tools]
            filled = [f | {"parameters": _BLANK_PARAMETERS | f["parameters"]} for f in functions]
            return [{"type": "function", "function": function} for function in filled]
        return self._tools

    def _needed(self, tools: list[dict[str, Any]] | None) -> list[Rewrite]:
        tagged, tags = _tagged(self._messages)
        tagged = self._prepared(tagged)
        tried: list[tuple[list[Message], InvalidArgument | None]] = []

        def fault(rewrites: dict[str, Rewrite]) -> InvalidArgument | None:
            messages = tagged
            for rewrite in rewrites.values():
                messages = rewrite(messages)
            for earlier, found in tried:  # most rewrites change nothing
                if earlier == messages:
                    return found
            tried.append((messages, self._fault(messages, tools, tags)))
            return tried[-1][1]

        if not fault({}):
            return []
        needed = rewrites_for(self.dialect)
        if found := fault(needed):
            raise found
        # A template that takes calls and results as they are may take neither without the other.
        for spared in [("calls", "results"), *((name,) for name in reversed(needed))]:
            fewer = {name: rewrite for name, rewrite in needed.items() if name not in spared}
            if not fault(fewer):
                needed = fewer
        return list(needed.values())

    def _fault(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, tags: dict[str, int]
    ) -> InvalidArgument | None:
        try:
            text = self._tokenizer.render_chat(messages, tools, self._variables, self._continuing)
        except InvalidArgument as error:
            return InvalidArgument(_TAGS.sub("", str(error)))
        if lost := tags.keys() - set(_TAGS.findall(text)):
            index = min(tags[tag] for tag in lost)
            role = self._messages[index]["role"][:200]
            problem = f"would be lost: the model's chat template drops it (its role is {role!r})"
            return InvalidField(f"messages[{index}]", problem)
        return None


def _tagged(messages: list[Message]) -> tuple[list[Message], dict[str, int]]:
    """A copy with a tag on each call, or else on the text. And the message that each tag is in."""
    tags: dict[str, int] = {}

    def tag(index: int) -> str:
        text = f"{_TAG}{index}c{len(tags)}e"
        tags[text] = index
        return text

    def with_tag(call: dict[str, Any], index: int) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": {"tag": tag(index)}}}

    copy = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [with_tag(call, index) for call in calls]}
        elif message["content"].strip() or message["role"] == "tool":
            message = message | {"content": message["content"] + tag(index)}
        copy.append(message)
    return copy, tags
