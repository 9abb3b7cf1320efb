"""From a prompt and flat keyword arguments to a GenerateRequest."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from ftcluster.v1 import inference_pb2 as pb

Conversation = Sequence[pb.Message | Mapping[str, Any]]
Prompt = str | Sequence[int] | Conversation

_CONSTRAINTS = ("json_schema", "regex", "grammar", "choices")


class Tool(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Mapping[str, Any]]  # a JSON Schema
    strict: NotRequired[bool]  # hold its calls to that schema


class Settings(TypedDict, total=False):
    """The fields of inference.proto, which explains each. None is the same as leaving one out."""

    model: str
    request_id: str
    max_new_tokens: int | None
    logprobs: bool
    top_logprobs: int
    prompt_logprobs: bool
    n: int
    beam_width: int
    length_penalty: float

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float]
    bad_words: Sequence[Sequence[int]]

    end_ids: Sequence[int]
    ignore_eos: bool
    stop: str | Sequence[str]
    stop_ids: Sequence[Sequence[int]]
    min_new_tokens: int

    json_schema: Mapping[str, Any] | str | None  # a schema, or its JSON text
    regex: str | None
    grammar: str | None
    choices: Sequence[str] | None

    tools: Sequence[Tool]
    tool_choice: Literal["auto", "none", "required"] | None
    tool_name: str | None
    chat_template_kwargs: Mapping[str, Any]


def generate_request(prompt: Prompt, settings: Settings) -> pb.GenerateRequest:
    if unknown := settings.keys() - Settings.__optional_keys__:
        raise TypeError(f"unknown settings: {', '.join(sorted(unknown))}")
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    for name in given.keys() & {"bad_words", "stop_ids"}:
        given[name] = [pb.TokenIds(ids=word) for word in given[name]]
    if "tools" in given:
        given["tools"] = list(map(_tool, given["tools"]))
    if "chat_template_kwargs" in given:
        given["chat_template_kwargs"] = json.dumps(given["chat_template_kwargs"])
    given |= _constraint(given)

    def take(message: Any) -> dict[str, Any]:
        return {name: given.pop(name) for name in given.keys() & message.DESCRIPTOR.fields_by_name}

    chat = take(pb.Chat)
    if isinstance(prompt, str):
        given["prompt"] = prompt
    elif len(prompt) and isinstance(prompt[0], pb.Message | Mapping):
        given["chat"] = {"messages": prompt, **chat}
    else:
        given["prompt_ids"] = {"ids": prompt}
    if chat and "chat" not in given:
        raise TypeError(f"only a list of messages takes {' and '.join(sorted(chat))}")
    sampling, stopping = pb.Sampling(**take(pb.Sampling)), pb.Stopping(**take(pb.Stopping))
    return pb.GenerateRequest(sampling=sampling, stopping=stopping, **given)


def _constraint(given: Mapping[str, Any]) -> dict[str, Any]:
    """The constraint, if its field needs another form. Of two, protobuf would silently keep one."""
    kinds = [kind for kind in _CONSTRAINTS if kind in given]
    if len(kinds) > 1:
        raise TypeError(f"a request takes one constraint, not {' and '.join(kinds)}")
    if "json_schema" in given and not isinstance(given["json_schema"], str):
        return {"json_schema": json.dumps(given["json_schema"])}
    if "choices" in given:
        if isinstance(given["choices"], str):
            raise TypeError("choices takes a list of texts, not one text")
        return {"choices": pb.Choices(texts=given["choices"])}
    return {}


def _tool(tool: Tool) -> pb.Tool:
    return pb.Tool(
        name=tool["name"],
        description=tool.get("description", ""),
        parameters=json.dumps(tool["parameters"]) if "parameters" in tool else "",
        strict=tool.get("strict", False),
    )


def tokenize_request(text: str | Conversation, add_special_tokens: bool) -> pb.TokenizeRequest:
    source: dict[str, Any] = (
        {"text": text} if isinstance(text, str) else {"chat": {"messages": text}}
    )
    return pb.TokenizeRequest(add_special_tokens=add_special_tokens, **source)
