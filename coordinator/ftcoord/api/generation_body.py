"""The settings of generation that all the HTTP APIs take."""
# ruff: noqa: RUF012  (pydantic copies a default)

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from ftcluster.sampling import RANGES
from ftcoord.api import limits
from ftcoord.api.bodies import Body, Json, List, Part
from ftcoord.api.constraints import ANY_OBJECT, Constraint
from ftcoord.api.params import check_count
from ftcoord.api.statuses import InvalidField

# Fields of chat completions that the other APIs spell in their own way, or lack.
CHAT_ONLY: Json = {
    "continue_final_message": False,
    "logprobs": False,
    "max_completion_tokens": None,
    "n": 1,
    "reasoning_effort": None,
    "response_format": None,
    "top_logprobs": 0,
}


class StructuredOutputs(Part):
    model_config = ConfigDict(extra="forbid")

    json_: Any = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: List[str] | None = None


class GenerationBody(Body):
    """What one API has and another lacks is taken by all, so that none is silently ignored."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json = {}
    stop: Annotated[List[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []
    stop_token_ids: List[int] = []
    min_tokens: int = 0
    ignore_eos: bool = False

    # Constraints, under the names that vLLM, SGLang and llama.cpp give them.
    structured_outputs: StructuredOutputs = StructuredOutputs.model_construct()
    guided_json: Any = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: List[str] | None = None
    json_schema: Any = None
    regex: str | None = None
    grammar: str | None = None

    def settings(self, own: Constraint | None, **names: str) -> Json:
        """Fields of RequestParams. `own` is what the API's own field for formats asks for."""
        return {
            "model": self.model,
            "sampling": self._sampling(),
            "fallback_temperature": 1.0,
            "logit_bias": self._biases(),
            "end_ids": self.stop_token_ids,
            "ignore_eos": self.ignore_eos,
            "stop": self.stop,
            "min_new_tokens": self.min_tokens,
            "constraint": self._constraint(own),
            "names": {
                "min_new_tokens": "min_tokens",
                "end_ids": "stop_token_ids",
                "tool_name": "tool_choice",
                **names,
            },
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

    def _constraint(self, own: Constraint | None) -> Constraint | None:
        outputs = self.structured_outputs
        any_object = ANY_OBJECT if outputs.json_object else None
        offered: list[tuple[Any, Any, str]] = [
            ("json_schema", outputs.json_, "structured_outputs.json"),
            ("json_schema", any_object, "structured_outputs.json_object"),
            ("regex", outputs.regex, "structured_outputs.regex"),
            ("grammar", outputs.grammar, "structured_outputs.grammar"),
            ("choices", outputs.choice, "structured_outputs.choice"),
            ("json_schema", self.guided_json, "guided_json"),
            ("regex", self.guided_regex, "guided_regex"),
            ("grammar", self.guided_grammar, "guided_grammar"),
            ("choices", self.guided_choice, "guided_choice"),
            ("json_schema", self.json_schema, "json_schema"),
            ("regex", self.regex, "regex"),
            ("grammar", self.grammar, "grammar"),
        ]
        given = [own] if own else []
        given += [Constraint(*row) for row in offered if row[1] is not None]
        if len(given) > 1:
            raise InvalidField(given[1].field, f"cannot be used with {given[0].field}: give one")
        return given[0] if given else None
