"""What an output is held to, and the grammar that stands for it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark

from ftcoord.api.schemas import SchemaError, enforceable

ANY_OBJECT = {"type": "object"}

# At most one space, or one line break and its indent, so that an output cannot run away in blanks.
_WHITESPACE = r"\x20|\n[\x20\t]{0,40}"
# Options of a Lark rule that forbid rolling a draft back, or that the sampler would not obey.
_RULE_OPTION = re.compile(
    r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*?\b(stop|max_tokens|temperature)\s*=", re.MULTILINE
)


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json_schema", "regex", "grammar", "choices"]
    value: Mapping[str, Any] | str | Sequence[str]  # a schema may be JSON text
    field: str  # the protocol's name for it, for errors


class Refusal(Exception):
    """Its arguments are a field and its problem, as an InvalidField's."""


def grammar_of(lark: str, named: Mapping[str, Constraint]) -> str:
    """llguidance's form of a Lark grammar whose rules may say `@name`."""
    # The model chooses how a fixed text is cut into tokens.
    first = {"lark_grammar": lark + '\n%llguidance {"no_forcing": true}\n'}
    others = [{"name": name, **_subgrammar(constraint)} for name, constraint in named.items()]
    return json.dumps({"grammars": [first, *others]}, ensure_ascii=False, separators=(",", ":"))


def quoted(text: str) -> str:
    """A text as a string of Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _subgrammar(constraint: Constraint) -> dict[str, Any]:
    value, field = constraint.value, constraint.field
    if isinstance(value, str) and constraint.kind != "regex":
        value = value.removeprefix("\N{BYTE ORDER MARK}")
    if constraint.kind == "json_schema":
        options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
        return {"json_schema": _schema(value, field) | options}
    if not value:
        raise Refusal(field, "is empty")
    if constraint.kind == "choices":
        if isinstance(value, str) or not all(isinstance(choice, str) for choice in value):
            raise Refusal(field, "must be a list of strings")
        return {"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(quoted, value))}
    if not isinstance(value, str):
        raise Refusal(field, "must be a string")
    if constraint.kind == "regex":
        if re.search("[\\ud800-\\udfff]", value):
            raise Refusal(field, "holds half of a surrogate pair, which is not text")
        return {"lark_grammar": f"start: /{regex_to_lark(value, 'dw')}/"}
    if option := _RULE_OPTION.search(value):
        raise Refusal(field, f"uses the rule option {option[1]}=, which is not supported")
    return {"lark_grammar": value}


def _schema(value: object, field: str) -> dict[str, Any]:
    try:
        schema = enforceable(json.loads(value) if isinstance(value, str) else value)
        json.dumps(schema, allow_nan=False)
    except SchemaError as error:
        raise Refusal(field, str(error)) from None
    except ValueError as error:
        raise Refusal(field, f"is not valid JSON: {error}") from None
    except RecursionError:
        raise Refusal(field, "is nested too deeply") from None
    return schema
