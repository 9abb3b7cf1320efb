"""Other ways to say the same conversation, for templates that refuse or drop a part of it.

Each changes a message only by what comes before it and right after it. So when a conversation
grows, its prompt keeps its beginning, and with that its place in the prefix cache.
"""

import json
from collections.abc import Callable
from functools import partial
from hashlib import blake2b
from itertools import groupby
from typing import Any

from ftcoord.api.chat.dialect import Dialect
from ftcoord.api.chat.formats import GLM_4, CallFormat

Message = dict[str, Any]
Rewrite = Callable[[list[Message]], list[Message]]

_LISTING = """\
You can call these tools:
{tools}

To call one, reply with nothing but:
{example}

When you have been given its result, answer in plain words. \
If a question needs no tool, answer it yourself."""


def rewrites_for(dialect: Dialect) -> dict[str, Rewrite]:
    """In the order in which they apply. All together leave only users and assistants, in turn."""
    return {
        "ids": _short_ids,
        "late system": _late_system_as_user,
        "reasoning": _remarks_as_reasoning,
        "remarks": _remarks_into_results,
        "one call": _one_call_a_turn,
        **({"observations": _observations} if dialect.calls is GLM_4 else {}),
        "calls": partial(calls_as_text, dialect.calls),
        "results": results_as_user,
        "neighbours": _merged_neighbours,
        "system": _system_as_user,
    }


def with_tools_listed(
    messages: list[Message], tools: list[dict[str, Any]], format: CallFormat
) -> list[Message]:
    listing = _LISTING.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=format.write([("tool_name", {"argument_name": "value"})]),
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": listing}, *messages]
    return [messages[0] | {"content": _joined(messages[0]["content"], listing)}, *messages[1:]]


def calls_as_text(format: CallFormat, messages: list[Message]) -> list[Message]:
    def written(message: Message) -> Message:
        functions = [call["function"] for call in message["tool_calls"]]
        calls = format.write([(function["name"], function["arguments"]) for function in functions])
        return _without(message, "tool_calls") | {"content": _joined(message["content"], calls)}

    return [written(message) if "tool_calls" in message else message for message in messages]


def results_as_user(messages: list[Message]) -> list[Message]:
    rewritten: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            rewritten.append({"role": "user", "content": "\n".join(results)})
        else:
            rewritten += run
    return rewritten


def _short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates demand nine letters or digits."""

    def short(id: str) -> str:
        fits = len(id) == 9 and id.isascii() and id.isalnum()
        return id if fits else blake2b(id.encode()).hexdigest()[:9]

    def renamed(message: Message) -> Message:
        if message["role"] == "tool":
            return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        return message

    return list(map(renamed, messages))


def _late_system_as_user(messages: list[Message]) -> list[Message]:
    opening = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    late = [m | {"role": "user"} if m["role"] == "system" else m for m in messages[opening:]]
    return _merged_neighbours(messages[:opening]) + late


def _remarks_as_reasoning(messages: list[Message]) -> list[Message]:
    """gpt-oss's template takes reasoning or text beside a call, and not both."""

    def moved(message: Message) -> Message:
        reasoning = _joined(message["reasoning_content"], message["content"])
        return message | {"content": "", "reasoning_content": reasoning}

    return [moved(m) if m.keys() >= {"tool_calls", "reasoning_content"} else m for m in messages]


def _remarks_into_results(messages: list[Message]) -> list[Message]:
    """Mistral's templates let no user speak after a tool."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and (runs[-1][0]["role"], message["role"]) == ("tool", "user"):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] | {"content": _joined(*(m["content"] for m in run))} for run in runs]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call is followed by its own result."""
    rewritten: list[Message] = []
    waiting: list[Message] = []  # the calls that have no result yet
    first: Message | None = None  # this one stays where it was, with the message's text

    def turns(calls: list[Message]) -> list[Message]:
        later = [call for call in calls if call is not first]
        return [{"role": "assistant", "content": "", "tool_calls": [call]} for call in later]

    for message in messages:
        if message["role"] == "tool":
            answered = [c for c in waiting if c["id"] == message.get("tool_call_id", "")][:1]
            waiting = [call for call in waiting if not (answered and call is answered[0])]
            rewritten += [*turns(answered), message]
        else:
            rewritten += turns(waiting)
            waiting = message.get("tool_calls", [])
            first = waiting[0] if waiting else None
            rewritten.append(message | {"tool_calls": [first]} if first else message)
    return rewritten + turns(waiting)


def _observations(messages: list[Message]) -> list[Message]:
    """GLM-4's template takes a call as a message whose `metadata` names the tool."""
    rewritten = []
    for message in messages:
        if message["role"] == "tool":
            rewritten.append(message | {"role": "observation"})
        elif message["content"] or "tool_calls" not in message:
            rewritten.append(_without(message, "tool_calls"))
        for function in (call["function"] for call in message.get("tool_calls", ())):
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            call = {"role": "assistant", "metadata": function["name"], "content": arguments}
            rewritten.append(call)
    return rewritten


def _merged_neighbours(messages: list[Message]) -> list[Message]:
    def speaker(numbered: tuple[int, Message]) -> str | int:
        number, message = numbered
        is_words = not message.keys() & {"tool_calls", "metadata"}
        role: str = message["role"]
        return role if is_words and role in ("system", "user", "assistant") else number

    runs = ([m for _, m in run] for _, run in groupby(enumerate(messages), speaker))
    return [run[0] | {"content": _joined(*(m["content"] for m in run))} for run in runs]


def _system_as_user(messages: list[Message]) -> list[Message]:
    if messages[0]["role"] != "system":
        return messages
    return _merged_neighbours([messages[0] | {"role": "user"}, *messages[1:2]]) + messages[2:]


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
