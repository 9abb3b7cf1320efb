"""Seeded JSON schemas that between them use every keyword that ftcluster enforces."""

import random
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_NAMES = ["name", "city", "age", "price", "tags", "owner", "état", "名前", 'a "b"', "x/y", "done"]
_WORDS = ["red", "green", "dark blue", "", "naïve", "你好", "🙂", 'say "hi"', "a\\b", "two\nlines"]
_FORMATS = ["date", "date-time", "time", "email", "ipv4", "ipv6", "uuid"]
_PATTERNS = [r"^[A-Z]{2}-\d{3}$", r"^[a-z]{3,8}( [a-z]{2,6})?$", r"^#[0-9a-f]{6}$", r"^(yes|no)!?$"]


def random_schema(seed: int) -> Schema:
    maker = _Maker(random.Random(seed))
    schema = maker.record(2) if seed % 5 else maker.value(2)
    return schema | {"$defs": maker.definitions} if maker.definitions else schema


class _Maker:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self.definitions: dict[str, Schema] = {}

    def value(self, depth: int) -> Schema:
        if depth == 0 or self._rng.random() < 0.4:
            return self._rng.choice([self._string, self._string, self._number, self._constant])()
        makers: list[Callable[[int], Schema]] = [
            *(self.record, self._mapping, self._list, self._list, self._tuple),
            *(self._union, self._tagged, self._merged, self._reference, self._chain),
        ]
        return self._rng.choice(makers)(depth - 1)

    def record(self, depth: int) -> Schema:
        names = self._rng.sample(_NAMES, self._rng.randint(1, 4))
        schema = {
            "type": "object",
            "properties": {name: self.value(depth) for name in names},
            "required": [name for name in names if self._rng.random() < 0.8],
        }
        return schema | self._rng.choice([{}, {"additionalProperties": False}, {"title": "Thing"}])

    def _string(self) -> Schema:
        shortest = self._rng.randint(0, 5)
        kinds = [
            {},
            {"maxLength": self._rng.randint(1, 30)},
            {"minLength": shortest, "maxLength": shortest + self._rng.randint(0, 12)},
            {"format": self._rng.choice(_FORMATS)},
            {"pattern": self._rng.choice(_PATTERNS)},
        ]
        return {"type": "string"} | self._rng.choice(kinds)

    def _number(self) -> Schema:
        low = self._rng.randint(-200, 200)
        high = low + self._rng.randint(10, 3000)
        kinds = [
            {"type": "integer"},
            {"type": "integer", "minimum": low, "maximum": high},
            {"type": "integer", "exclusiveMinimum": low, "maximum": high, "multipleOf": 5},
            {"type": "number", "minimum": low / 4, "exclusiveMaximum": high / 4},
            {"type": "number", "minimum": 0, "maximum": high, "multipleOf": 0.5},
            {"type": ["number", "null"]},
        ]
        return self._rng.choice(kinds)

    def _constant(self) -> Schema:
        kinds: list[Schema] = [
            {"type": "boolean"},
            {"enum": self._rng.sample(_WORDS, 3)},
            {"enum": [1, 2.5, None, "1", [True]]},
            {"const": {"unit": self._rng.choice(_WORDS)}},
        ]
        return self._rng.choice(kinds)

    def _mapping(self, depth: int) -> Schema:
        values = self.value(depth)
        kinds: list[Schema] = [
            {"additionalProperties": values, "minProperties": 1},
            {"additionalProperties": values, "propertyNames": {"enum": _NAMES[:3]}},
            {"patternProperties": {"^id_[a-z]{1,4}$": values}, "additionalProperties": False},
        ]
        schema = self._rng.choice(kinds)
        return (
            {"type": "object"}
            | schema
            | ({} if "propertyNames" in schema else {"maxProperties": 2})
        )

    def _list(self, depth: int) -> Schema:
        fewest = self._rng.randint(0, 2)
        counts = {"minItems": fewest, "maxItems": fewest + self._rng.randint(1, 2)}
        return {"type": "array", "items": self.value(depth)} | counts

    def _tuple(self, depth: int) -> Schema:
        items = [self.value(depth), self.value(0)]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": 2}

    def _union(self, depth: int) -> Schema:
        return {"anyOf": [self.value(depth), self.value(0), {"type": "null"}]}

    def _tagged(self, depth: int) -> Schema:
        branches = [self.record(depth) for _ in range(2)]
        for tag, branch in zip(["cat", "dog"], branches, strict=True):
            branch["properties"] = {"kind": {"const": tag}} | branch["properties"]
        return {"oneOf": branches}

    def _merged(self, depth: int) -> Schema:
        parts = [{"properties": {name: self.value(depth)}, "required": [name]} for name in "ab"]
        return {"type": "object", "allOf": parts, "maxProperties": 3}

    def _reference(self, depth: int) -> Schema:
        target = self.value(depth)
        self.definitions[name := f"Part{len(self.definitions)}"] = target
        return {"$ref": f"#/$defs/{name}", "description": "A part."}

    def _chain(self, depth: int) -> Schema:
        payload = self.value(0)
        name = f"Link{len(self.definitions)}"
        rest = {"anyOf": [{"$ref": f"#/$defs/{name}"}, {"type": "null"}]}
        properties = {"value": payload, "next": rest}
        self.definitions[name] = {"type": "object", "properties": properties, "required": ["next"]}
        return {"$ref": f"#/$defs/{name}"}
