"""What an output is held to, and the grammar that stands for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json_schema", "regex", "grammar", "choices"]
    value: Mapping[str, Any] | str | Sequence[str]
    field: str  # the protocol's name for it, for errors
