"""What an output says, in order. Every API spells these same events in its own way."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of the answer. It is never empty."""

    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """A piece of what a chat model thinks before it answers. It is never empty."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """A whole call."""

    id: str
    name: str
    arguments: str  # a JSON object


Event = Text | Reasoning | ToolCall


def joined(events: Iterable[Event]) -> list[Event]:
    """The same events, with each run of text or of reasoning made one."""
    result: list[Event] = []
    for kind, run in groupby(events, type):
        if issubclass(kind, Text | Reasoning):
            result.append(kind(text_of(run, kind)))
        else:
            result += run
    return result


def text_of(events: Iterable[Event], kind: type[Text | Reasoning] = Text) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))
