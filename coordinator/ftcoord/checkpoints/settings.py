"""A checkpoint's settings files, read as data. The classes that they name are never loaded."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ftcluster.errors import UserError

T = TypeVar("T")


class Settings:
    """Typed access that blames a bad value on its file and key. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any], origin: str, scope: str = "") -> None:
        self.values, self.origin = values, origin
        self._scope = scope  # what messages put before a key

    @classmethod
    def read(cls, path: Path) -> Settings:
        """The settings in a JSON file, or none if there is no such file."""
        try:
            values = json.loads(path.read_bytes()) if path.exists() else {}
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not valid text ({error}); save it as UTF-8") from None
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise UserError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of a key, which is required unless it has a default."""
        if key not in self:
            if default is None:
                raise UserError(f"{self.origin} lacks the setting {self._scope}{key}")
            return default
        try:
            return TypeAdapter(kind).validate_python(self.values[key])
        except ValidationError as error:
            raise self.refusal(key, error.errors()[0]["msg"].lower()) from None

    def section(self, key: str) -> Settings:
        """The settings of a nested object."""
        return Settings(self.get(key, dict[str, Any]), self.origin, f"{self._scope}{key}.")

    def within(self, scope: str) -> Settings:
        """The settings whose keys begin with `scope` and a dot."""
        start = f"{scope}."
        own = {k.removeprefix(start): v for k, v in self.values.items() if k.startswith(start)}
        return Settings(own, self.origin, self._scope + start)

    def updated(self, changes: Mapping[str, Any]) -> Settings:
        return Settings({**self.values, **changes}, self.origin, self._scope)

    def over(self, defaults: Mapping[str, Any]) -> Settings:
        """With defaults for the keys that are missing. A null stays."""
        return Settings({**defaults, **self.values}, self.origin, self._scope)

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.get(key, kind) if key in self else None

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, bool, default)

    def size(self, *spellings: str, default: int | None = None) -> int:
        key = next((key for key in spellings if key in self), spellings[0])
        if (value := self.get(key, int, default)) < 1:
            raise self.refusal(key, "it must be at least 1")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 < (value := self.get(key, float, default)) < math.inf:
            raise self.refusal(key, "it must be a positive number")
        return value

    def between(self, key: str, low: float, high: float) -> float | None:
        if (value := self.optional(key, float)) is not None and not low <= value <= high:
            raise self.refusal(key, f"it must be from {low} to {high}")
        return value

    def ids(self, key: str) -> list[int]:
        """A setting that holds one token id, several, or none."""
        if isinstance(self.values.get(key), list):
            return self.get(key, list[int])
        return [self.get(key, int)] if key in self else []

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        if (value := self.get(key, str, default)) not in options:
            raise self.refusal(key, f"the supported values are {', '.join(options)}")
        return options[value]

    def require(self, key: str, supported: bool | float | str) -> None:
        """Refuse any other value of a setting that would change the output."""
        if self.get(key, type(supported), supported) != supported:
            raise self.refusal(key, f"only {json.dumps(supported)} is supported")

    def refusal(self, key: str, reason: str) -> UserError:
        value = json.dumps(self.values.get(key), ensure_ascii=False)
        value = value if len(value) <= 80 else value[:77] + "..."
        return UserError(f"{self.origin} sets {self._scope}{key} to {value}: {reason}")
