"""What a tool's JSON Schema says of its arguments, for formats that write strings bare."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Schema = Mapping[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"$comment", "$schema", "default", "deprecated", "description", "examples", "title"}
_FLAT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_MOST_BRANCHES = 64


@dataclass(frozen=True)
class Parameter:
    required: bool
    types: frozenset[str]  # empty if the schema does not say
    is_text: bool  # it allows any string, and nothing else but perhaps null
    choices: tuple[str, ...]  # the strings that it allows, if it lists them and nothing else


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema
    field: str
    held: bool = False  # a grammar holds its calls to the schema

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        properties, required = self.schema.get("properties"), self.schema.get("required")
        if not isinstance(properties, Mapping):
            return {}
        needed = set(map(str, required)) if isinstance(required, list) else set()
        return {key: self._parameter(each, key in needed) for key, each in properties.items()}

    @property
    def is_flat(self) -> bool:
        """Whether to hold each parameter to its own schema is to hold the whole."""
        properties, required = self.schema.get("properties", {}), self.schema.get("required", [])
        return (
            self.schema.keys() <= _FLAT
            and self.schema.get("type", "object") == "object"
            and isinstance(properties, Mapping)
            and all(isinstance(each, Mapping) for each in properties.values())
            and isinstance(required, list)
            and all(isinstance(key, str) and key in properties for key in required)
            and self.schema.get("additionalProperties", "properties" not in self.schema) is False
        )

    @property
    def closed_schema(self) -> Schema:
        """A model that may add arguments of its own invention can do so without end."""
        closing = {"additionalProperties": False} if self.is_flat else {}
        return {**closing, **self.schema, "type": "object"}

    def schema_of(self, key: str) -> Schema:
        """A parameter's schema in a flat tool, with the definitions that it needs."""
        schema: Schema = self.schema["properties"][key]
        definitions = {key: self.schema[key] for key in _DEFINITIONS if key in self.schema}
        return {**schema, **definitions} if "$ref" in json.dumps(schema) else schema

    def _parameter(self, schema: object, required: bool) -> Parameter:
        branches = self._branches(schema)
        types = frozenset(kind for branch in branches for kind in _types(branch))
        rules = {key for branch in branches for key in branch} - _ANNOTATIONS
        typed = all(map(_types, branches))
        is_text = typed and rules == {"type"} and types - {"null"} == {"string"}
        listed = branches[0].get("enum") if len(branches) == 1 else None
        is_choice = rules <= {"type", "enum"} and types == {"string"} and _are_strings(listed)
        choices = tuple(listed) if listed and is_choice else ()
        return Parameter(required, types if typed else frozenset(), is_text, choices)

    def _branches(self, schema: object) -> list[Schema]:
        """The schemas of which a value must meet one."""
        pending = [schema]
        branches: list[Schema] = []
        for _ in range(_MOST_BRANCHES):
            if not pending:
                return branches
            if not isinstance(each := pending.pop(), Mapping):
                break
            rules = each.keys() - _ANNOTATIONS
            if rules == {"anyOf"} and isinstance(each["anyOf"], list):
                pending += each["anyOf"]
            elif rules == {"$ref"}:
                pending.append(self._target(str(each["$ref"])))
            else:
                branches.append(each)
        return [{}]

    def _target(self, reference: str) -> object:
        target: object = self.schema
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target


def _types(schema: Schema) -> list[str]:
    kinds = schema.get("type")
    if kinds is None and _are_strings(schema.get("enum", [schema.get("const")])):
        return ["string"]
    return [kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if type(kind) is str]


def _are_strings(values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)
