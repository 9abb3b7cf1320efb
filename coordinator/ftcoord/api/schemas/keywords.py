"""The keywords of JSON Schema, and the rules that concern one schema without those inside it."""

from typing import Any

from ftcoord.api.schemas.formats import ENFORCED_FORMATS, FORMAT_PATTERNS, without_lookahead

_EXACT = 2**53  # llguidance holds numbers as float64

Schema = dict[str, Any]

PLAIN = {
    *("type", "const", "enum", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "minLength", "maxLength", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ONE_SCHEMA = {"items", "additionalProperties"}
SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
SCHEMA_MAPS = {"properties", "patternProperties"}
APPLICATORS = {"$ref", "anyOf", "oneOf", "allOf"}
STRUCTURE = APPLICATORS | SCHEMA_MAPS | _ONE_SCHEMA | {"required", "prefixItems"}
# Every other keyword of drafts 4 to 2020-12 that can reject a value. The rest are annotations.
UNSUPPORTED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef", "x-guidance"),
}


class SchemaError(Exception):
    """Its text follows the name of the field that held the schema."""


def strings(value: object) -> list[str]:
    """The value, if it is a list of strings."""
    return value if isinstance(value, list) and all(isinstance(v, str) for v in value) else []


def constants(schema: Schema) -> list[object]:
    """The values that a schema lists, if none is an array or an object."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and not any(isinstance(value, list | dict) for value in values):
        return values
    return []


def with_prefix_items(schema: Schema, path: str) -> Schema:
    """A tuple of the earlier drafts, as 2020-12 spells it."""
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        if "prefixItems" in schema:
            raise SchemaError(f"has both prefixItems and a list of items at {path}")
        schema["prefixItems"] = schema.pop("items")
    if "prefixItems" in schema and "additionalItems" in schema:
        schema.setdefault("items", schema["additionalItems"])
    return schema


def make_exact(schema: Schema, path: str) -> None:
    """Draw in the bounds of wide types, such as int64, and refuse any other number that large."""
    for key, value in schema.items():
        if key in PLAIN and any(abs(number) > _EXACT for number in _numbers(value)):
            bound = value if isinstance(value, int | float) else 0
            if key in ("maximum", "exclusiveMaximum") and bound > 0:
                schema[key] = _EXACT
            elif key in ("minimum", "exclusiveMinimum") and bound < 0:
                schema[key] = -_EXACT
            else:
                raise SchemaError(f"has a number past 2^53 at {path}/{key}, which would be rounded")


def _numbers(value: object) -> list[float]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for child in value for number in _numbers(child)]
    return [value] if isinstance(value, int | float) else []


def is_idle(key: str, schema: Schema) -> bool:
    """Whether an unsupported keyword rejects nothing here."""
    if key == "uniqueItems":
        return not schema[key] or schema.get("maxItems") in (0, 1)
    return key in UNSUPPORTED and key not in ("if", "contains") and schema[key] in ({}, True)


def lists_its_properties(schema: Schema) -> bool:
    if "patternProperties" in schema:
        return "properties" not in schema and "required" not in schema
    listed = schema.get("properties")
    if listed is None or "minProperties" in schema:
        return False
    return set(strings(schema.get("required"))) <= set(listed)


def check_count(schema: Schema, path: str) -> None:
    """No grammar can keep the keys that a model coins from repeating, so those count as one."""
    fewest = schema.get("minProperties")
    coins_keys = schema.get("additionalProperties") is not False or "patternProperties" in schema
    required = set(strings(schema.get("required")))
    if coins_keys and isinstance(fewest, int) and fewest > len(required) + 1:
        raise SchemaError(f"uses minProperties at {path}, which cannot be enforced on free keys")


def with_format(schema: Schema, name: object, path: str) -> Schema:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = without_lookahead(schema["pattern"])
    types = schema.get("type", "string")
    if not isinstance(name, str) or "string" not in (strings(types) or [types]):
        return schema
    if name in ENFORCED_FORMATS:
        schema["format"] = name
    elif name in FORMAT_PATTERNS:
        if pattern := FORMAT_PATTERNS[name]:
            schema["allOf"] = [*schema.get("allOf", ()), {"pattern": f"^(?:{pattern})$"}]
    elif not {"pattern", "enum", "const"}.intersection(schema):  # which would spell it out
        problem = f"uses the format {name[:100]!r} at {path}, which cannot be enforced"
        raise SchemaError(f"{problem}: give a pattern")
    return schema
