"""The files of `--json-schema` and `--grammar`, however an editor saved them."""

import json
from pathlib import Path

from ftcluster.errors import UserError
from ftcluster.network import MAX_REQUEST_BYTES
from ftcluster.text import decode_text

# A schema with none of these at its top holds an answer to nothing.
_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_KEYWORDS |= {"required", "additionalProperties", "patternProperties", "prefixItems", "pattern"}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_REQUEST_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the file {path}: {error.strerror}") from None
    if len(data) > MAX_REQUEST_BYTES:
        raise UserError(f"{path} is larger than a request's limit of {MAX_REQUEST_BYTES} bytes")
    text = decode_text(data, path)
    if not text.strip():
        raise UserError(f"{path} is empty")
    return text


def read_schema(path: Path) -> str:
    """The server judges the schema. This catches a file that holds something else."""
    text = read_text(path)
    try:
        schema = json.loads(text, parse_int=str)  # `int` refuses very long numbers
    except json.JSONDecodeError as error:
        found = text[error.pos :].partition("\n")[0][:30]
        raise UserError(
            f"{path} is not JSON at line {error.lineno}, column {error.colno} "
            f"({repr(found) if found else 'the end'}): {error.msg}. JSON needs double quotes, "
            "and allows no comments and no comma before a closing bracket"
        ) from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    if not isinstance(schema, dict):
        raise UserError(f'{path} must hold a JSON Schema, which is an object: {{"type": ...}}')
    for key in ("json_schema", "schema", "function", "parameters", "input_schema"):
        if isinstance(schema.get(key), dict):
            raise UserError(f"{path} wraps its schema in {key!r}: put the schema alone in the file")
    if schema and not _KEYWORDS & schema.keys():
        raise UserError(
            f"{path} has no keyword such as type or properties, so it would allow any answer: "
            "it must hold a JSON Schema, not an example"
        )
    return text
