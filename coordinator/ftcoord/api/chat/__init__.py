"""A chat, in no protocol's terms: from messages to a prompt, and from the reply to events.

conversation  what a client sends
formats       how each family writes calls and reasoning, as data; `dialect` picks a model's
prompt        the messages through the model's template, with `rewrites` where it needs them
parser        the reply as it streams, with `calls` and `cursor` to read a call
grammar       the Lark that holds a reply to a format, with `schemas` for a tool's parameters
reply         gives a request its parser and its grammar
"""

from ftcoord.api.chat.conversation import Chat, Message
from ftcoord.engine.events import ToolCall

__all__ = ["Chat", "Message", "ToolCall"]
