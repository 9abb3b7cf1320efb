"""The bodies of OpenAI's requests, and the RequestParams that they stand for."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ftcluster.sampling import RANGES
from ftcoord.api import limits
from ftcoord.api.chat import Chat, Message, ToolCall
from ftcoord.api.json_text import parse_json
from ftcoord.api.params import RequestParams, check_count
from ftcoord.api.statuses import InvalidField

Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]

# These cannot change the result.
_IGNORED = frozenset(
    {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
# These are not supported, but clients send them with the value that asks for nothing.
_NEUTRAL: dict[str, object] = {
    "function_call": "none",
    "functions": [],
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "suffix": "",
    "verbosity": "medium",
}
_NAMES = {"min_new_tokens": "min_tokens", "end_ids": "stop_token_ids"}


class Part(BaseModel):
    """Part of a body. Clients add keys of their own to these, and send back what they received."""

    model_config = ConfigDict(strict=True, extra="ignore")


class StreamOptions(Part):
    include_usage: bool | None = None


class Body(Part):
    """What completions and chat share."""

    model: str = ""
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] = {}
    stop: Annotated[List[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []
    n: int = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Beyond OpenAI's own, under the names that other open servers use.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: List[int] = []
    return_token_ids: bool = False

    _sent_bytes: int = 0

    @classmethod
    def parse(cls, data: bytes) -> Self:
        given = {name: value for name, value in parse_json(data).items() if value is not None}
        for name, value in given.items():
            if not (name in cls.model_fields or name in _IGNORED or _NEUTRAL.get(name) == value):
                only = f" except as {json.dumps(_NEUTRAL[name])}" if name in _NEUTRAL else ""
                raise InvalidField(name, f"is not supported{only}: leave it out")
        try:
            body = cls.model_validate(given)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
            path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in error["loc"])
            cause = error["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
            problem = "is missing" if error["type"] == "missing" else f"is not valid: {cause}"
            raise InvalidField(path.lstrip(".") or "the body", problem) from None
        body._sent_bytes = len(data)
        return body

    def _settings(self, **names: str) -> dict[str, Any]:
        newer = self.max_completion_tokens is not None
        length = "max_completion_tokens" if newer else "max_tokens"
        return {
            "model": self.model,
            "max_new_tokens": getattr(self, length),
            "sampling": self._sampling(),
            "fallback_temperature": 1.0,
            "logit_bias": self._biases(),
            "end_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "stop": self.stop,
            "min_new_tokens": self.min_tokens,
            "n": self.n,
            "names": {**_NAMES, "max_new_tokens": length, **names},
        }

    def _sampling(self) -> dict[str, float]:
        given = self.model_dump(include=set(RANGES), exclude_none=True)
        if self.top_k == -1:
            given["top_k"] = 0
        if self.top_p == 0:  # OpenAI takes this for the likeliest token alone
            given |= {"top_k": 1, "top_p": 1}
        if self.seed is not None:
            given["seed"] = self.seed % (1 << 64)
        return given

    def _biases(self) -> list[tuple[int, float]]:
        check_count("logit_bias", self.logit_bias, limits.MAX_LOGIT_BIAS)
        try:
            return [(int(token), float(bias)) for token, bias in self.logit_bias.items()]
        except (ValueError, TypeError, OverflowError):
            raise InvalidField("logit_bias", "must map token ids to numbers") from None


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: int | None = None
    best_of: int | None = None

    def params(self) -> list[RequestParams]:
        if self.best_of not in (None, 1, self.n):
            raise InvalidField("best_of", "is not supported except as n: leave it out")
        settings = self._settings(top_logprobs="logprobs")
        settings["top_logprobs"] = self.logprobs or 0
        settings["fallback_max_new_tokens"] = 16
        # An echo with no new token is a request to score the prompt, if only to throw that away.
        scored = self.logprobs is not None or settings["max_new_tokens"] == 0
        settings["prompt_logprobs"] = self.echo and scored
        prompts = self._prompts()
        return [
            RequestParams(prompt, prompts_in_call=len(prompts), **settings) for prompt in prompts
        ]

    def _prompts(self) -> list[str | list[int]]:
        one = self.prompt
        several = isinstance(one, list) and one and isinstance(one[0], str | list)
        prompts: list[Any] = one if several else [one]
        check_count("prompt", prompts, limits.MAX_PROMPTS)
        if len(prompts) > 1 and self.n > (most := limits.MAX_CHOICES // len(prompts)):
            raise InvalidField("n", f"must be at most {most} for {len(prompts)} prompts")
        for prompt in prompts:
            are_ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
            if not (are_ids or isinstance(prompt, str)):
                raise InvalidField("prompt", "must be text, token ids, or a list of either")
        return prompts


def _content(value: object) -> object:
    if not isinstance(value, list):
        return "" if value is None else value
    texts = []
    for part in value:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal"):
            raise ValueError(f"a part of type {kind!r} is not supported; only text is")
        if not isinstance(text := part.get(kind), str):
            raise ValueError(f"a part of type {kind!r} needs a string under that key")
        texts.append(text)
    return "\n".join(texts)


class CalledFunction(Part):
    name: str
    arguments: str = ""


class CalledTool(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Part):
    role: str
    content: Annotated[str, BeforeValidator(_content)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[List[CalledTool], Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_call_id: str | None = None

    def neutral(self) -> Message:
        return Message(
            # OpenAI renamed this role, and chat templates know only the old name.
            role="system" if self.role == "developer" else self.role,
            content=self.content,
            reasoning=self.reasoning_content or self.reasoning or "",
            tool_calls=[
                ToolCall(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls or ()
            ],
            tool_call_id=self.tool_call_id or "",
            name=self.name or "",
        )


class Function(Part):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(Body):
    messages: Annotated[List[ChatMessage], Field(max_length=limits.MAX_MESSAGES)]
    tools: Annotated[List[Tool], Field(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    logprobs: bool = False
    top_logprobs: int = 0

    def params(self) -> list[RequestParams]:
        if self.tool_choice not in ("auto", "none"):
            raise InvalidField("tool_choice", 'is not supported except as "auto" or "none"')
        if self.top_logprobs and not self.logprobs:
            raise InvalidField("top_logprobs", "needs logprobs to be true")
        tools = self.tools if self.tool_choice == "auto" else []
        for index, tool in enumerate(tools):
            if tool.function.strict:
                problem = "is not supported except as false: nothing holds a call to its schema"
                raise InvalidField(f"tools[{index}].function.strict", problem)
        chat = Chat(
            [message.neutral() for message in self.messages],
            [{k: v for k, v in t.function if v is not None and k != "strict"} for t in tools],
            self.chat_template_kwargs,
            self._sent_bytes,
        )
        return [RequestParams(chat, top_logprobs=self.top_logprobs, **self._settings())]
