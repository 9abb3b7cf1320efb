"""Rewrites a JSON schema into one that llguidance enforces in full, or refuses it.

Whatever meets the result meets the original. The result may allow less: an object that lists its
properties gets no others, unless the schema asks for them.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ftcoord.api.schemas.keywords import (
    APPLICATORS,
    PLAIN,
    SCHEMA_LISTS,
    SCHEMA_MAPS,
    STRUCTURE,
    UNSUPPORTED,
    Schema,
    SchemaError,
    check_count,
    constants,
    is_idle,
    lists_its_properties,
    make_exact,
    strings,
    with_format,
    with_prefix_items,
)

__all__ = ["SchemaError", "enforceable"]

MAX_DEPTH = 50  # of schemas inside schemas. llguidance reads JSON of at most 128 levels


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
        schema = with_prefix_items(self._with_tags(self._with_names(schema)), path)
        schema = {key: value for key, value in schema.items() if not is_idle(key, schema)}
        if unsupported := sorted(UNSUPPORTED.intersection(schema)):
            raise SchemaError(f"uses {unsupported[0]} at {path}, which cannot be enforced")

        combined = APPLICATORS.intersection(schema) and len(STRUCTURE.intersection(schema)) > 1
        alone = alone and not combined
        result = {}
        for key, value in schema.items():
            if key in PLAIN:
                result[key] = value
            elif key == "$ref":
                result[key] = self._refer(value, alone)
            elif key in STRUCTURE:
                result[key] = self._children(key, value, f"{path}/{key}", depth + 1, alone)
        if alone and lists_its_properties(result):
            result.setdefault("additionalProperties", False)
        check_count(result, path)
        make_exact(result, path)
        return with_format(result, schema.get("format"), path)

    def _children(self, key: str, value: Any, path: str, depth: int, alone: bool) -> Any:
        if key in SCHEMA_MAPS:
            if not isinstance(value, dict):
                raise SchemaError(f"must have an object at {path}")
            return {k: self._rewrite(v, f"{path}/{k}", depth, alone) for k, v in value.items()}
        if key in SCHEMA_LISTS:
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
        if is_reference and len((PLAIN | STRUCTURE).intersection(schema)) == 1:
            schema = self._resolve(schema["$ref"])
        return schema if isinstance(schema, dict) else {}

    def _with_names(self, schema: Schema) -> Schema:
        """A mapping whose keys are any strings, an enum or a pattern, without `propertyNames`."""
        if not isinstance(schema.get("propertyNames"), dict):
            return schema
        names = self._followed(schema["propertyNames"])
        rules = (PLAIN | STRUCTURE | UNSUPPORTED | {"format"}).intersection(names)
        if names.get("type") == "string":
            rules.remove("type")
        rest = {key: value for key, value in schema.items() if key != "propertyNames"}
        if not rules:
            return rest
        if SCHEMA_MAPS.intersection(schema):
            return schema
        values, closed = rest.get("additionalProperties", True), {"additionalProperties": False}
        if rules in ({"enum"}, {"const"}) and (keys := strings(constants(names))):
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
            values = [constants(self._followed(each.get(tag))) for each in objects]
            if all(values) and len(set().union(*values)) == sum(map(len, values)):
                tagged = [
                    {"type": "object", **each, "required": [*strings(each.get("required")), tag]}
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
