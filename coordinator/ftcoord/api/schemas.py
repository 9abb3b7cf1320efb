"""Rewrites a JSON schema into one that llguidance enforces in full, or refuses it.

Whatever meets the result meets the original. The result may allow less: an object that lists its
properties gets no others, unless the schema asks for them.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ftcoord.api.string_formats import ENFORCED_FORMATS, FORMAT_PATTERNS, without_lookahead

MAX_DEPTH = 50  # of schemas inside schemas. llguidance reads JSON of at most 128 levels

_EXACT = 2**53  # llguidance holds numbers as float64

Schema = dict[str, Any]

_PLAIN = {
    *("type", "const", "enum", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "minLength", "maxLength", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ONE_SCHEMA = {"items", "additionalProperties"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties"}
_APPLICATORS = {"$ref", "anyOf", "oneOf", "allOf"}
_STRUCTURE = _APPLICATORS | _SCHEMA_MAPS | _ONE_SCHEMA | {"required", "prefixItems"}
# Every other keyword of drafts 4 to 2020-12 that can reject a value. The rest are annotations.
_UNSUPPORTED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef", "x-guidance"),
}


class SchemaError(Exception):
    """Its text follows the name of the field that held the schema."""


def enforceable(schema: object) -> Schema:
    if not isinstance(schema, dict):
        raise SchemaError("must be a JSON object")
    return _Rewriter(schema).whole()


class _Rewriter:
    """`alone` says that no other schema describes the same value, so objects may be closed."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._anchors = dict(_anchors(root))
        self._names: dict[tuple[str, bool], str] = {}
        self._unwritten: list[tuple[str, bool]] = []

    def whole(self) -> Schema:
        """Each schema that is referred to becomes one of `$defs`."""
        result, definitions = self._rewrite(self._root, "#", 0, alone=True), {}
        while self._unwritten:
            reference, alone = key = self._unwritten.pop()
            target = self._resolve(reference)
            definitions[self._names[key]] = self._rewrite(target, reference, 0, alone)
        if result is False:
            raise SchemaError("allows no value")
        return {**result, "$defs": definitions}

    def _rewrite(self, schema: object, path: str, depth: int, alone: bool) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise SchemaError(f"must have a schema at {path}: an object, true or false")
        if depth > MAX_DEPTH:
            raise SchemaError(f"is nested more than {MAX_DEPTH} schemas deep")
        if schema.get("not") in ({}, True):  # as zod spells "absent"
            return False
        schema = _with_prefix_items(self._with_tags(self._with_names(schema)), path)
        schema = {key: value for key, value in schema.items() if not _is_idle(key, schema)}
        if unsupported := sorted(_UNSUPPORTED.intersection(schema)):
            raise SchemaError(f"uses {unsupported[0]} at {path}, which cannot be enforced")

        combined = _APPLICATORS.intersection(schema) and len(_STRUCTURE.intersection(schema)) > 1
        alone = alone and not combined
        result = {}
        for key, value in schema.items():
            if key in _PLAIN:
                result[key] = value
            elif key == "$ref":
                result[key] = self._refer(value, alone)
            elif key in _STRUCTURE:
                result[key] = self._children(key, value, f"{path}/{key}", depth + 1, alone)
        if alone and _lists_its_properties(result):
            result.setdefault("additionalProperties", False)
        _check_count(result, path)
        _make_exact(result, path)
        return _with_format(result, schema.get("format"), path)

    def _children(self, key: str, value: Any, path: str, depth: int, alone: bool) -> Any:
        if key in _SCHEMA_MAPS:
            if not isinstance(value, dict):
                raise SchemaError(f"must have an object at {path}")
            return {k: self._rewrite(v, f"{path}/{k}", depth, alone) for k, v in value.items()}
        if key in _SCHEMA_LISTS:
            if not isinstance(value, list):
                raise SchemaError(f"must have a list at {path}")
            alone = alone and (key not in ("allOf", "oneOf") or len(value) == 1)
            return [self._rewrite(v, f"{path}/{i}", depth, alone) for i, v in enumerate(value)]
        return self._rewrite(value, path, depth, alone)

    def _refer(self, reference: object, alone: bool) -> str:
        if not isinstance(reference, str):
            raise SchemaError("has a $ref that is not a string")
        if (reference, alone) not in self._names:
            self._names[reference, alone] = str(len(self._names))
            self._unwritten.append((reference, alone))
        return "#/$defs/" + self._names[reference, alone]

    def _resolve(self, reference: str) -> Any:
        base, _, pointer = unquote(reference).partition("#/")
        try:
            target: Any = self._root if base in ("", "#") else self._anchors[base]
            for step in pointer.split("/") if pointer else ():
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(f"refers to {reference[:200]}, which is not inside it") from None
        return target

    def _followed(self, schema: Any) -> Schema:
        """What a schema stands for, if it is a plain reference. Empty if that is no object."""
        is_reference = isinstance(schema, dict) and isinstance(schema.get("$ref"), str)
        if is_reference and len((_PLAIN | _STRUCTURE).intersection(schema)) == 1:
            schema = self._resolve(schema["$ref"])
        return schema if isinstance(schema, dict) else {}

    def _with_names(self, schema: Schema) -> Schema:
        """A mapping whose keys are any strings, an enum or a pattern, without `propertyNames`."""
        if not isinstance(schema.get("propertyNames"), dict):
            return schema
        names = self._followed(schema["propertyNames"])
        rules = (_PLAIN | _STRUCTURE | _UNSUPPORTED | {"format"}).intersection(names)
        if names.get("type") == "string":
            rules.remove("type")
        rest = {key: value for key, value in schema.items() if key != "propertyNames"}
        if not rules:
            return rest
        if _SCHEMA_MAPS.intersection(schema):
            return schema
        values, closed = rest.get("additionalProperties", True), {"additionalProperties": False}
        if rules in ({"enum"}, {"const"}) and (keys := _strings(_constants(names))):
            return rest | {"properties": dict.fromkeys(keys, values)} | closed
        if rules == {"pattern"} and isinstance(names["pattern"], str):
            return rest | {"patternProperties": {names["pattern"]: values}} | closed
        return schema

    def _with_tags(self, schema: Schema) -> Schema:
        """A `oneOf` of objects that differ in a tag, as an `anyOf` of those that show their tag."""
        if not isinstance(schema.get("oneOf"), list) or "anyOf" in schema:
            return schema
        branches = [self._followed(branch) for branch in schema["oneOf"]]
        listed = [branch.get("properties") for branch in branches]
        objects = [each for each in listed if isinstance(each, dict)]
        if not objects or len(objects) < len(listed):
            return schema
        for tag in objects[0]:
            values = [_constants(self._followed(each.get(tag))) for each in objects]
            if all(values) and len(set().union(*values)) == sum(map(len, values)):
                tagged = [
                    {"type": "object", **each, "required": [*_strings(each.get("required")), tag]}
                    for each in branches
                ]
                rest = {key: value for key, value in schema.items() if key != "oneOf"}
                return rest | {"anyOf": tagged}
        return schema


def _anchors(value: object) -> Iterator[tuple[str, Schema]]:
    """The schemas that a $ref can name by their $id or $anchor."""
    if isinstance(value, dict):
        for key, prefix in ("$id", ""), ("$anchor", "#"):
            if isinstance(value.get(key), str):
                yield prefix + value[key], value
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from _anchors(child)


def _strings(value: object) -> list[str]:
    """The value, if it is a list of strings."""
    return value if isinstance(value, list) and all(isinstance(v, str) for v in value) else []


def _constants(schema: Schema) -> list[object]:
    """The values that a schema lists, if none is an array or an object."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and not any(isinstance(value, list | dict) for value in values):
        return values
    return []


def _with_prefix_items(schema: Schema, path: str) -> Schema:
    """A tuple of the earlier drafts, as 2020-12 spells it."""
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        if "prefixItems" in schema:
            raise SchemaError(f"has both prefixItems and a list of items at {path}")
        schema["prefixItems"] = schema.pop("items")
    if "prefixItems" in schema and "additionalItems" in schema:
        schema.setdefault("items", schema["additionalItems"])
    return schema


def _make_exact(schema: Schema, path: str) -> None:
    """Draw in the bounds of wide types, such as int64, and refuse any other number that large."""
    for key, value in schema.items():
        if key in _PLAIN and any(abs(number) > _EXACT for number in _numbers(value)):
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


def _is_idle(key: str, schema: Schema) -> bool:
    """Whether an unsupported keyword rejects nothing here."""
    if key == "uniqueItems":
        return not schema[key] or schema.get("maxItems") in (0, 1)
    return key in _UNSUPPORTED and key not in ("if", "contains") and schema[key] in ({}, True)


def _lists_its_properties(schema: Schema) -> bool:
    if "patternProperties" in schema:
        return "properties" not in schema and "required" not in schema
    listed = schema.get("properties")
    if listed is None or "minProperties" in schema:
        return False
    return set(_strings(schema.get("required"))) <= set(listed)


def _check_count(schema: Schema, path: str) -> None:
    """No grammar can keep the keys that a model coins from repeating, so those count as one."""
    fewest = schema.get("minProperties")
    coins_keys = schema.get("additionalProperties") is not False or "patternProperties" in schema
    required = set(_strings(schema.get("required")))
    if coins_keys and isinstance(fewest, int) and fewest > len(required) + 1:
        raise SchemaError(f"uses minProperties at {path}, which cannot be enforced on free keys")


def _with_format(schema: Schema, name: object, path: str) -> Schema:
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = without_lookahead(schema["pattern"])
    types = schema.get("type", "string")
    if not isinstance(name, str) or "string" not in (_strings(types) or [types]):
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
