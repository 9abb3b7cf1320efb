"""Reads a text that is still growing.

Whenever an answer would depend on text that has not come yet, Incomplete is raised. So whatever is
read through a cursor comes out the same, wherever the text was cut.
"""

import json
import re
from functools import cache

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+\-]*")
_KEY = re.compile(r"""[^\s:=,(){}\[\]<>"']*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_INSIDE = {quote: re.compile(rf"(?:[^{quote}\\]+|\\.?)*+", re.DOTALL) for quote in "\"'"}
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)
_AS_IN_JSON = {"\\'": "'", '"': '\\"'}
_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_DEEPEST = 128


class Incomplete(Exception):
    """More text will tell."""


class Mismatch(Exception):
    """The text is not what was expected, however it goes on."""


class Cursor:
    def __init__(self, text: str, last: bool) -> None:
        self.text, self.last = text, last
        self.at = 0
        self.quoted = 0  # the end of the last bare string. Marks before it are only its text

    def at_end(self) -> bool:
        if self.at == len(self.text) and not self.last:
            raise Incomplete
        return self.at == len(self.text)

    def sees(self, mark: str) -> bool:
        ahead = self.text[self.at : self.at + len(mark)]
        if ahead != mark and mark.startswith(ahead) and not self.last:
            raise Incomplete
        return ahead == mark

    def take(self, mark: str) -> bool:
        if seen := self.sees(mark):
            self.at += len(mark)
        return seen

    def skip(self, mark: str) -> bool:
        """Take a mark, or as much of it as was written before the text was cut off."""
        if self.last and mark.startswith(self.text[self.at : self.at + len(mark)]):
            self.at = min(self.at + len(mark), len(self.text))
            return True
        return self.take(mark)

    def expect(self, mark: str) -> None:
        self.space()
        if not self.take(mark):
            raise Mismatch

    def run(self, pattern: re.Pattern[str]) -> str:
        """Take a run of characters, which may be empty."""
        match = pattern.match(self.text, self.at)
        assert match
        self.at = match.end()
        self.at_end()
        return match[0]

    def space(self) -> None:
        self.run(_SPACE)

    def prose(self, marks: tuple[str, ...]) -> str:
        """Take the text that is certainly neither a mark nor the whitespace before one."""
        start, end = self.at, len(self.text)
        found = _finder(marks, self.last).search(self.text, start) if marks else None
        taken = self.text[start : found.start() if found else end]
        if found:
            taken = taken.rstrip()
        self.at += len(taken)
        return taken

    def bare(self, mark: str) -> str:
        """Take a string that has no escapes, and the mark that ends it."""
        start, end = self.at, self.text.find(mark, self.at)
        if end < 0:
            self.at = self.quoted = len(self.text)
            self.at_end()
            raise Mismatch
        self.at = self.quoted = end + len(mark)
        return self.text[start:end]

    def value(self, quote: str = "", depth: int = 0) -> str:
        """Take a value, and give it as JSON. Numbers keep their digits.

        Besides JSON, this reads what models write for it: Python's quotes and constants, keys
        without quotes, a comma too many, and strings between a format's own `quote`.
        """
        if depth > _DEEPEST:
            raise Mismatch
        self.space()
        if self.take("{"):
            return as_object(self.members("}", quote, depth))
        if self.take("["):
            items = []
            while not self._closes("]"):
                items.append(self.value(quote, depth + 1))
                self._comma("]")
            return f"[{', '.join(items)}]"
        if (text := self._string(quote)) is not None:
            return as_string(text)
        word = self.run(_WORD)
        if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
            raise Mismatch
        return _CONSTANTS.get(word, word)

    def members(self, closing: str, quote: str = "", depth: int = 0) -> dict[str, str]:
        """Take the rest of an object, or of a call's keyword arguments. The values are JSON."""
        members = {}
        while not self._closes(closing):
            key = self._string(quote)
            if key is None and not (key := self.run(_KEY)):
                raise Mismatch
            self.expect("=" if closing == ")" else ":")
            members[key] = self.value(quote, depth + 1)
            self._comma(closing)
        return members

    def _closes(self, closing: str) -> bool:
        self.space()
        return self.take(closing)

    def _comma(self, closing: str) -> None:
        self.space()
        if not (self.take(",") or self.sees(closing)):
            raise Mismatch

    def _string(self, own_quote: str) -> str | None:
        if own_quote and self.take(own_quote):
            return self.bare(own_quote)
        for quote, inside in _INSIDE.items():
            if self.take(quote):
                escaped = self.run(inside)
                self.expect(quote)
                return _unescaped(escaped)
        return None


def as_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_object(members: dict[str, str]) -> str:
    return "{" + ", ".join(f"{as_string(key)}: {value}" for key, value in members.items()) + "}"


def _unescaped(escaped: str) -> str:
    escaped = _ESCAPE_OR_QUOTE.sub(lambda found: _AS_IN_JSON.get(found[0], found[0]), escaped)
    try:
        text: str = json.loads(f'"{escaped}"', strict=False)
        text.encode()  # an escape may have spelled half of a surrogate pair
    except ValueError:
        raise Mismatch from None
    return text


@cache
def _finder(marks: tuple[str, ...], last: bool) -> re.Pattern[str]:
    """Finds a mark, or the end of a text that more could turn into one."""
    beginnings = {mark[:length] for mark in marks for length in range(len(mark))}
    unfinished = [] if last else [re.escape(beginning) + r"\Z" for beginning in beginnings]
    return re.compile("|".join([*map(re.escape, marks), *unfinished]))
