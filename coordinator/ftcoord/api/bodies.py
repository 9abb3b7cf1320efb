"""Reading the JSON body of a request to any of the HTTP APIs."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError
from starlette.requests import Request

from ftcoord.api.json_text import parse_json
from ftcoord.api.statuses import InvalidField
from ftcoord.api.tasks import off_loop

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]
Json = dict[str, Any]


class Part(BaseModel):
    """Part of a body. Clients add keys of their own to these, and send back what they received."""

    model_config = ConfigDict(strict=True, extra="ignore")


def text_parts(keys: Mapping[str, str]) -> BeforeValidator:
    """Takes a list of parts in place of a string. `keys` says where each type keeps its text."""

    def join(value: object) -> object:
        if not isinstance(value, list):
            return "" if value is None else value
        texts = []
        for part in value:
            kind = part.get("type") if isinstance(part, dict) else None
            if not (isinstance(kind, str) and kind in keys):
                raise ValueError(f"a part of type {kind!r} is not supported; only text is")
            if not isinstance(text := part.get(keys[kind]), str):
                raise ValueError(f"a part of type {kind!r} needs a string under {keys[kind]!r}")
            texts.append(text)
        return "\n".join(texts)

    return BeforeValidator(join)


class Body(Part):
    """A field that is null is left out."""

    # Fields that would change the answer and are not supported, with any value that asks nothing.
    unsupported: ClassVar[Json] = {}
    # The other fields that may be sent and are not read. None: any.
    hints: ClassVar[frozenset[str] | None] = None

    model: str = ""

    _given: Json = PrivateAttr()
    _sent_bytes: int = PrivateAttr()

    @classmethod
    async def read(cls, request: Request, convert: Callable[[Self], T]) -> tuple[Self, T]:
        """The body, and what `convert` makes of it on the same thread."""
        data = await request.body()

        def work() -> tuple[Self, T]:
            body = cls._parse(data)
            return body, convert(body)

        return await off_loop(len(data), work)

    @classmethod
    def _parse(cls, data: bytes) -> Self:
        given = {name: value for name, value in parse_json(data).items() if value is not None}
        for name, value in given.items():
            if name in cls.unsupported:
                check_neutral(name, value, cls.unsupported[name])
            elif not (name in cls.model_fields or cls.hints is None or name in cls.hints):
                check_neutral(name, value, None)
        try:
            body = cls.model_validate(given)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
            path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in error["loc"])
            cause = error["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
            problem = "is missing" if error["type"] == "missing" else f"is not valid: {cause}"
            raise InvalidField(path.lstrip(".") or "the body", problem) from None
        body._given, body._sent_bytes = given, len(data)
        return body


def check_neutral(field: str, value: object, neutral: object) -> None:
    if value is not None and value != neutral:
        only = "" if neutral is None else f" except as {json.dumps(neutral)}"
        raise InvalidField(field, f"is not supported{only}: leave it out")


def function(name: str, description: str | None, parameters: Json | None, strict: object) -> Json:
    """A tool as `Chat.functions` has it."""
    optional = {"description": description, "parameters": parameters, "strict": strict or None}
    return {"name": name} | {key: value for key, value in optional.items() if value is not None}
