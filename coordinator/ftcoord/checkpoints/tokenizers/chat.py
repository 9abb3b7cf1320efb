"""A checkpoint's chat template, rendered in transformers' sandbox and with its extensions."""

from collections.abc import Mapping
from typing import Any

from ftcoord.errors import InvalidArgument

Message = dict[str, Any]

# The arguments of the renderer, and what it gives to every template.
_RESERVED = {
    "add_generation_prompt",
    "chat_template",
    "compiled_template",
    "continue_final_message",
    "conversations",
    "dict",
    "documents",
    "messages",
    "namespace",
    "raise_exception",
    "range",
    "return_assistant_tokens_mask",
    "strftime_now",
    "tools",
}


class ChatTemplate:
    """`variants` has the `default` template, and perhaps another for `tool_use`."""

    def __init__(self, variants: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        # Imported now, so that no request waits for it. This module does not pull in torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render, self._special_tokens = render_jinja_template, special_tokens
        self._default = variants["default"]
        self.source = variants.get("tool_use", self._default)

    def render(
        self, messages: list[Message], tools: list[Any] | None, variables: Mapping[str, Any]
    ) -> str:
        if taken := sorted(variables.keys() & {*_RESERVED, *self._special_tokens}):
            raise InvalidArgument(f"chat_template_kwargs cannot set {taken[0]}")
        # Templates expect a missing key where OpenAI's clients send null.
        chat = [{k: v for k, v in message.items() if v is not None} for message in messages]
        try:
            texts, _ = self._render(
                conversations=[chat],
                tools=tools or None,
                chat_template=self.source if tools else self._default,
                add_generation_prompt=True,
                **self._special_tokens,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidArgument(f"the chat template refused the messages: {error}") from None
        return texts[0]
