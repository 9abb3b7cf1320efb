"""Reads the calls that start at a cursor, by a format's layouts."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ftcoord.api.chat.cursor import Cursor, Mismatch, as_object, as_string
from ftcoord.api.chat.formats import CallFormat, Pairs, mark_of, parts_of
from ftcoord.api.chat.schemas import Parameter, Tool
from ftcoord.engine.events import ToolCall

_NAME = re.compile(r"[\w.:/\-]{0,256}")
_TAGGED_KEY = re.compile(r"[^<>\n]{0,256}")
_AFTER_AN_OBJECT = re.compile(r"[\s,;}\]]*")  # models miscount their brackets
_LONGEST_HEADER = 64
_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_TYPES = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


class CallReader:
    def __init__(
        self,
        formats: Sequence[CallFormat],
        tools: Mapping[str, Tool],
        held: bool,
        only_offered: bool = False,
    ):
        """If a grammar has `held` the calls, no spelling that it would not have seen is one."""
        self._tools, self._held, self._only_offered = tools, held, only_offered
        self._odd_names = sorted((n for n in tools if not _NAME.fullmatch(n)), reverse=True)
        self._layouts: list[tuple[CallFormat, str]] = []
        marks: list[str] = []
        for format in formats:
            layouts = [format.layout, *(() if held else format.variants)]
            layouts += [format.layout.replace(format.mark, mark) for mark in format.other_marks]
            self._layouts += [(format, layout) for layout in layouts]
            marks += [format.mark, *format.other_marks, *(() if held else map(mark_of, layouts))]
        self.marks = tuple(dict.fromkeys(filter(None, marks)))
        ends = [end for each in formats for end in (*parts_of(each.tail), each.section[1])]
        self.closings = tuple(end for end in dict.fromkeys(ends) if end.startswith("<"))

    def read(self, cursor: Cursor, marked: bool) -> list[ToolCall]:
        """Take the calls that a mark announces, or else bare ones. If there are none, stay."""
        start = cursor.at
        for format, layout in self._layouts:
            if bool(mark_of(layout)) == marked:
                with suppress(Mismatch):
                    return self._read(cursor, format, layout)
                cursor.at = start
        return []

    def _read(self, cursor: Cursor, format: CallFormat, layout: str) -> list[ToolCall]:
        mark = mark_of(layout)
        if not mark and not self._may_be_bare(cursor, format):
            raise Mismatch
        cursor.take(format.section[0])
        name = ""
        calls: list[tuple[str, str]] = []
        parts = list(parts_of(layout))
        while not calls:
            part = parts.pop(0)
            cursor.space()
            if part == "$name":
                name = self._name(cursor)
            elif part in ("$call", "$calls"):
                calls = _objects(cursor, fenced=bool(mark))
            elif part == "$arguments":
                calls = [(name, self._arguments(cursor, format, name))]
            else:
                read_part(cursor, part, parts)
                if part == mark:  # which some write twice
                    cursor.space()
                    cursor.take(mark)
        for part in parts:  # the call is whole, even if its closing marks are missing
            cursor.space()
            cursor.skip(part)
        if not all(self._is_call(*call, marked=bool(mark)) for call in calls):
            raise Mismatch
        return [ToolCall("", *call) for call in calls]  # the Answer gives each its id

    def _is_call(self, name: str, arguments: str, *, marked: bool) -> bool:
        """A tool that the model made up needs a mark and arguments, or prose could pass for one."""
        if name in self._tools:
            return True
        is_named = bool(name) and name.isprintable()
        return marked and is_named and arguments != "{}" and not self._only_offered

    def _may_be_bare(self, cursor: Cursor, format: CallFormat) -> bool:
        if self._held or format.layout.startswith("$name"):
            spelled = format.head if self._held else str
            return any(cursor.sees(spelled(name)) for name in self._tools)
        return True

    def _name(self, cursor: Cursor) -> str:
        name = next(filter(cursor.take, self._odd_names), "") or cursor.run(_NAME)
        if not name:
            raise Mismatch
        return name

    def _arguments(self, cursor: Cursor, format: CallFormat, name: str) -> str:
        pairs = format.pairs
        quote = pairs.quote if pairs else ""
        if cursor.take("{"):
            return as_object(cursor.members("}", quote))
        if pairs is None:
            raise Mismatch
        if pairs.brackets[0]:
            cursor.expect(pairs.brackets[0])
            return as_object(cursor.members(pairs.brackets[1], quote))
        return as_object(self._tagged(cursor, format, pairs, self._tools.get(name)))

    def _tagged(
        self, cursor: Cursor, format: CallFormat, pairs: Pairs, tool: Tool | None
    ) -> dict[str, str]:
        """Arguments between marks. Only a mark that ends the call shows that none is missing."""
        before, _, after = pairs.layout.partition("$value")
        opening, _, *middle = parts_of(before)
        [closing] = parts_of(after)
        tail = parts_of(format.tail)
        ends = tail[:1] if self._held else (*tail, format.mark)
        members: dict[str, str] = {}
        while not any(map(cursor.sees, ends if members else tail[:1])):
            cursor.expect(opening)
            key = cursor.run(_TAGGED_KEY).strip()
            for part in middle:
                cursor.expect(part)
            parameter = tool.parameters.get(key) if tool else None
            if tool and tool.held and parameter and not (parameter.is_text or parameter.choices):
                members[key] = cursor.value()
                cursor.expect(closing)
                cursor.space()
                continue
            start = cursor.at
            text = _up_to(cursor, closing, (opening, *ends))
            if (inner := self._inner_call(text, format, opening)) is not None:
                cursor.quoted = start + len(text[:inner].rstrip())
                raise Mismatch
            if before.endswith("\n"):
                text = text.removeprefix("\n").removesuffix("\n")
            members[key] = _typed(text, parameter)
        return members

    def _inner_call(self, value: str, format: CallFormat, opening: str) -> int | None:
        """Where a call begins that owns this value's closing mark, since this one had none."""
        if self._held or (at := value.rfind(format.mark)) < 0:
            return None
        rest = "".join(value[at:].split())
        heads = ("".join(format.head(name).split()) + opening for name in self._tools)
        return at if any(map(rest.startswith, heads)) else None


def read_part(cursor: Cursor, part: str, following: Sequence[str]) -> None:
    """Take a part of a layout that carries nothing."""
    if part == "$id":
        cursor.run(_NAME)
    elif part == "$any":
        for _ in range(_LONGEST_HEADER):
            if cursor.sees(following[0]) or cursor.at_end():
                return
            cursor.at += 1
    else:
        cursor.expect(part)


def _objects(cursor: Cursor, fenced: bool) -> list[tuple[str, str]]:
    """Calls as JSON objects: one, several in a row, or a list, perhaps in a block of code."""
    fenced = fenced and (cursor.take("```json") or cursor.take("```"))
    cursor.space()
    cursor.take("[")
    calls = [_object(cursor)]
    while True:
        cursor.run(_AFTER_AN_OBJECT)
        end = cursor.at
        try:
            calls.append(_object(cursor))
        except Mismatch:
            cursor.at = end
            break
    if fenced:
        cursor.take("```")
    return calls


def _object(cursor: Cursor) -> tuple[str, str]:
    cursor.expect("{")
    members = cursor.members("}")
    name = members.get("name", "")
    arguments = next((members[key] for key in _ARGUMENTS_KEYS if key in members), None)
    if arguments is None and not members.keys() <= {"name", "id", "type"}:
        raise Mismatch  # or what it does hold would be lost
    if arguments in (None, "null", '""'):
        arguments = "{}"
    elif arguments.startswith('"'):
        arguments = _whole_value(json.loads(arguments))
    if not (name.startswith('"') and arguments and arguments.startswith("{")):
        raise Mismatch
    return json.loads(name), arguments


def _up_to(cursor: Cursor, closing: str, followers: tuple[str, ...]) -> str:
    """A closing mark that nothing of the format follows is part of the value."""
    start = cursor.at
    while True:
        cursor.bare(closing)
        end = cursor.at - len(closing)
        cursor.space()
        if any(map(cursor.sees, followers)):
            return cursor.text[start:end]


def _typed(text: str, parameter: Parameter | None) -> str:
    """Bare text as JSON: a string, unless it reads as something else that the schema allows."""
    types = parameter.types if parameter else frozenset()
    if value := _whole_value(text):
        kind = _TYPES.get(value[0], "number")
        allowed = kind in types or (kind == "number" and "integer" in types)
        if kind != "string" and (allowed or "string" not in types):
            return value
    return as_string(text)


def _whole_value(text: str) -> str | None:
    cursor = Cursor(text.strip(), last=True)
    with suppress(Mismatch):
        value = cursor.value()
        return value if cursor.at_end() else None
    return None
