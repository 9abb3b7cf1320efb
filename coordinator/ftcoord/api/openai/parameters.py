"""The bodies of OpenAI's requests, and the RequestParams that they stand for."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from ftcoord.api import limits
from ftcoord.api.bodies import Json, Part
from ftcoord.api.constraints import ANY_OBJECT, Constraint
from ftcoord.api.generation_body import GenerationBody
from ftcoord.api.openai.conversation import Conversation
from ftcoord.api.params import RequestParams, check_count
from ftcoord.api.statuses import InvalidField


class StreamOptions(Part):
    include_usage: bool | None = None


class NamedSchema(Part):
    schema_: Json = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema_: Json | None = Field(None, alias="schema")  # where llama.cpp takes it

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            if self.json_schema or self.schema_ is not None:
                raise InvalidField("response_format.type", "must be json_schema, to give a schema")
            return None
        if self.json_schema:
            schema = self.json_schema.schema_
            return Constraint("json_schema", schema, "response_format.json_schema.schema")
        if self.schema_ is not None:
            return Constraint("json_schema", self.schema_, "response_format.schema")
        if self.type == "json_schema":
            raise InvalidField("response_format.json_schema", "is missing")
        return Constraint("json_schema", ANY_OBJECT, "response_format")


class OpenAiBody(GenerationBody):
    """What completions and chat share."""

    unsupported: ClassVar[Json] = {
        "function_call": "none",
        "functions": [],
        "modalities": ["text"],
        "suffix": "",
        "verbosity": "medium",
    }
    hints = frozenset(
        {
            "cache_prompt",
            "guided_decoding_backend",
            "metadata",
            "prediction",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int = 1
    response_format: ResponseFormat = ResponseFormat.model_construct()
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    def _settings(self, **names: str) -> Json:
        newer = self.max_completion_tokens is not None
        length = "max_completion_tokens" if newer else "max_tokens"
        settings = self.settings(self.response_format.constraint(), max_new_tokens=length, **names)
        return settings | {"max_new_tokens": getattr(self, length), "n": self.n}


class CompletionBody(OpenAiBody):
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


class ChatBody(Conversation, OpenAiBody):
    logprobs: bool = False
    top_logprobs: int = 0

    def params(self) -> RequestParams:
        if "messages" not in self.model_fields_set:
            raise InvalidField("messages", "is missing")
        if self.top_logprobs and not self.logprobs:
            raise InvalidField("top_logprobs", "needs logprobs to be true")
        names = {
            f"tools[{offered}].parameters": f"tools[{given}].function.parameters"
            for offered, given in enumerate(self.allowed_tools())
        }
        return RequestParams(self.chat(), top_logprobs=self.top_logprobs, **self._settings(**names))
