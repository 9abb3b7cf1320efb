"""Splits a chat model's text, as it streams, into reasoning, answer and calls.

The events do not depend on how the text was cut into pieces. What only looks like a call stays
text. Whitespace beside a mark belongs to nothing.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

from ftcoord.api.chat.calls import CallReader, read_part
from ftcoord.api.chat.cursor import Cursor, Incomplete, Mismatch
from ftcoord.api.chat.formats import ThoughtFormat, mark_of, parts_of
from ftcoord.engine.events import Event, Reasoning, Text, ToolCall

Phase = Literal["start", "thought", "answer"]

_BETWEEN_CALLS = re.compile(r"[\s;]*")
_SHORT = 128  # characters


@dataclass(frozen=True)
class ReplyRules:
    phase: Phase  # where the prompt leaves the model
    thought: ThoughtFormat
    calls: CallReader
    may_think: bool = True
    parallel_calls: bool = True
    verbatim: bool = False  # a constraint holds the answer, so nothing in it is a mark


class ReplyParser:
    """Each state takes one step, and names the next. A step that needs more text is undone."""

    def __init__(self, rules: ReplyRules) -> None:
        self._rules = rules
        self._state: _State = _FIRST_STATES[rules.phase]
        self._framing = tuple(map(mark_of, rules.thought.framing))
        self._called = False
        self._held: list[str] = []
        self._awaited = 0  # characters, until the held text is read again
        self._events: list[Event] = []

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _held=self._held.copy())
        return twin

    @property
    def thinking(self) -> bool:
        return self._state in (ReplyParser._thought_start, ReplyParser._thought)

    def feed(self, text: str, last: bool) -> list[Event]:
        self._held.append(text)
        self._awaited -= len(text)
        if self._awaited > 0 and not last:
            return []
        cursor, self._events = Cursor("".join(self._held), last), []
        done = 0
        try:
            while not cursor.at_end():
                cursor.quoted = 0
                self._state = self._state(self, cursor)
                done = cursor.at
        except Incomplete:
            pass
        rest = cursor.text[done:]
        # A long call is read again only when it has grown by a share, so the cost stays linear.
        self._held, self._awaited = [rest], (len(rest) - _SHORT) // 4
        return self._events

    def _start(self, cursor: Cursor) -> "_State":
        rules, start = self._rules, cursor.at
        cursor.space()
        if rules.may_think and cursor.take(rules.thought.opening):
            return ReplyParser._thought_start
        if self._emit_calls(rules.calls.read(cursor, marked=True) or self._last_calls(cursor)):
            return ReplyParser._after_call
        if self._take_framing(cursor):
            return ReplyParser._start
        cursor.at = start
        return ReplyParser._answer

    def _thought_start(self, cursor: Cursor) -> "_State":
        cursor.space()
        return ReplyParser._thought

    def _thought(self, cursor: Cursor) -> "_State":
        closing, start = self._rules.thought.closing, cursor.at
        if text := cursor.prose((closing, *self._rules.calls.marks)):
            self._events.append(Reasoning(text))
            return ReplyParser._thought
        # A call in a thought is only a plan, unless the model forgets to end the thought.
        end = cursor.text.find(closing, start)
        if end < 0:
            if not cursor.last:
                raise Incomplete
            return ReplyParser._endless_thought
        if text := cursor.text[start:end].rstrip():
            self._events.append(Reasoning(text))
        cursor.at = end + len(closing)
        return ReplyParser._after_thought

    def _endless_thought(self, cursor: Cursor) -> "_State":
        start = cursor.at
        if not cursor.prose(self._rules.calls.marks):
            cursor.space()
            calls = self._run_of_calls(cursor, marked=True)
            if calls and cursor.at_end():
                self._emit_calls(calls)
                return ReplyParser._answer
            cursor.at = max(cursor.at, cursor.quoted) if calls else self._past_mark(cursor)
        self._events.append(Reasoning(cursor.text[start : cursor.at]))
        return ReplyParser._endless_thought

    def _after_thought(self, cursor: Cursor) -> "_State":
        if self._rules.verbatim:
            cursor.take(self._rules.thought.gap)
        else:
            cursor.space()
        return ReplyParser._start

    def _answer(self, cursor: Cursor) -> "_State":
        rules, start = self._rules, cursor.at
        if not cursor.prose(() if rules.verbatim else rules.calls.marks + self._framing):
            cursor.space()
            if self._emit_calls(rules.calls.read(cursor, marked=True)):
                return ReplyParser._after_call
            if self._take_framing(cursor):
                return ReplyParser._start
            cursor.at = self._past_mark(cursor)
        self._events.append(Text(cursor.text[start : cursor.at]))
        return ReplyParser._answer

    def _after_call(self, cursor: Cursor) -> "_State":
        self._take_leavings(cursor)
        if self._emit_calls(self._rules.calls.read(cursor, marked=True)):
            return ReplyParser._after_call
        return ReplyParser._start if self._framing else ReplyParser._answer

    def _last_calls(self, cursor: Cursor) -> list[ToolCall]:
        """Calls that have no mark count only if nothing else follows them."""
        start = cursor.at
        calls = self._run_of_calls(cursor, marked=False)
        if calls and cursor.at_end():
            return calls
        cursor.at = start
        return []

    def _run_of_calls(self, cursor: Cursor, marked: bool) -> list[ToolCall]:
        calls: list[ToolCall] = []
        read = self._rules.calls.read
        while more := read(cursor, marked) or (calls and read(cursor, not marked)):
            calls += more
            self._take_leavings(cursor)
        return calls

    def _take_leavings(self, cursor: Cursor) -> None:
        cursor.run(_BETWEEN_CALLS)
        while not cursor.at_end() and any(map(cursor.skip, self._rules.calls.closings)):
            cursor.run(_BETWEEN_CALLS)

    def _take_framing(self, cursor: Cursor) -> bool:
        start = cursor.at
        for parts in map(parts_of, self._rules.thought.framing):
            try:
                for index, part in enumerate(parts):
                    read_part(cursor, part, parts[index + 1 :])
                return True
            except Mismatch:
                cursor.at = start
        return False

    @staticmethod
    def _past_mark(cursor: Cursor) -> int:
        """Where to look for the next mark, when the one at the cursor began nothing."""
        return min(max(cursor.at + 1, cursor.quoted), len(cursor.text))

    def _emit_calls(self, calls: list[ToolCall]) -> bool:
        for call in calls:
            if self._rules.parallel_calls or not self._called:
                self._events.append(call)
            self._called = True
        return bool(calls)


_State = Callable[[ReplyParser, Cursor], "_State"]
_FIRST_STATES: dict[Phase, _State] = {
    "start": ReplyParser._start,
    "thought": ReplyParser._thought_start,
    "answer": ReplyParser._answer,
}
