"""The Lark that holds a reply to its model's formats: a free thought, then calls or an answer."""

import json
import re
from collections.abc import Sequence

from ftcoord.api.chat.formats import Pairs, parts_of
from ftcoord.api.chat.prompt import Prompt
from ftcoord.api.chat.schemas import Tool
from ftcoord.api.constraints import Constraint, quoted
from ftcoord.api.grammars import GrammarCompiler

_TERMINALS = ("TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/", "ID: /[A-Za-z0-9]{9}/")
_PLAIN_KEY = re.compile(r"[\w.\-]{1,256}")
_ROOTED_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


class ReplyGrammar:
    """`lark` refers to the constraints of `named`."""

    def __init__(
        self,
        compiler: GrammarCompiler,
        prompt: Prompt,
        tools: Sequence[Tool],
        answer: Constraint | None,
        *,
        must_call: bool,
        parallel_calls: bool,
    ) -> None:
        self._literal, self._is_special = compiler.literal, compiler.is_special
        self._prompt, self._format = prompt, prompt.dialect.calls
        self._tools, self._parallel_calls = tools, parallel_calls
        self._rules: dict[tuple[str, str], str] = {}  # the name, by options and body
        self.named: dict[str, Constraint] = {}

        thought = prompt.dialect.thought
        opening = self._literal(thought.answer if prompt.phase != "answer" else "")
        gap = thought.gap if answer and not must_call else thought.gap.strip()
        if must_call:
            body = f"SPACE? {self._calls()}"
        elif answer:
            body = f"{opening} {self._refer(answer)}" + (f" | {self._calls()}" if tools else "")
        elif thought.answer and prompt.phase != "answer":
            body = f"{opening} TEXT | {self._calls()}"
        else:
            body = f"TEXT | {self._calls(after_text=True)}"
        start = f"start: {self._thought(gap)} ({body})"
        rules = [f"{name}{options}: {body}" for (options, body), name in self._rules.items()]
        self.lark = "\n".join([start, *rules, *_TERMINALS])

    def _thought(self, gap: str) -> str:
        prompt, thought = self._prompt, self._prompt.dialect.thought
        if prompt.phase != "thought" and not prompt.may_think:
            return ""
        rest = f"{self._through(thought.closing)} {self._literal(gap)}"
        if prompt.phase == "thought":
            return rest
        if self._is_special(parts_of(thought.opening)[0]):
            opening = self._literal(thought.lead + thought.opening)
        else:  # or free text would run on through it
            opening = self._rule(quoted(thought.lead + thought.opening), "[lazy]")
        return f"({opening} {rest})?"

    def _calls(self, after_text: bool = False) -> str:
        format, mark = self._format, self._format.mark
        before, after = format.frame
        repeated = "" if before else mark  # each call starts with it
        calls = []
        for tool in self._tools:
            head = format.head(tool.name).removeprefix(repeated)
            if after_text and not mark:
                opening = self._rule(f"/\\s*/ {quoted(head)}", "[lazy]")
            else:
                opening = " ID ".join(map(self._literal, head.split("$id")))
            calls.append(f"{opening} {self._arguments(tool)}")
        call = self._rule(f"({' | '.join(calls)}) {self._literal(format.tail)}")
        more = ""
        if self._parallel_calls and format.between is not None:
            more = f"({self._literal(format.between + repeated)} {call})*"
        spell = self._through if after_text and mark else self._literal
        start = f"({' | '.join(map(spell, [mark, *format.other_marks]))})"
        if inner := before.removeprefix(mark):  # SentencePiece puts a space after a mark
            start += f' " "? {self._literal(inner)}'
        return f"{start} {call} {more} {self._literal(after)}"

    def _arguments(self, tool: Tool) -> str:
        pairs = self._format.pairs
        if not (pairs and _fits_pairs(tool)):  # the parser takes a JSON object in every format
            return self._refer(Constraint("json_schema", tool.closed_schema, tool.field))
        keys = sorted(tool.parameters) if pairs.sorted else list(tool.parameters)
        separator = self._literal(pairs.separator)
        first = rest = '""'  # the pairs from a key on: when none came before it, and when some did
        for key in reversed(keys):
            pair = self._rule(self._pair(pairs, tool, key))
            if tool.parameters[key].required:
                first = self._rule(f"{pair} {rest}")
                rest = self._rule(f"{separator} {first}")
            else:
                first = self._rule(f"{pair} {rest} | {first}")
                rest = self._rule(f"({separator} {pair})? {rest}")
        opening, closing = map(self._literal, pairs.brackets)
        return f"{opening} {first} {closing}"

    def _pair(self, pairs: Pairs, tool: Tool, key: str) -> str:
        before, _, after = pairs.layout.partition("$value")
        parameter, quote = tool.parameters[key], pairs.quote
        is_bare = quote or not pairs.brackets[0]
        if is_bare and parameter.choices:
            value = " | ".join(self._literal(quote + text + quote) for text in parameter.choices)
        elif quote and parameter.is_text:
            value = f"{self._literal(quote)} {self._through(quote)}"
            value += ' | "null"' if "null" in parameter.types else ""
        elif is_bare and parameter.is_text:
            [closing] = parts_of(after)
            value, after = self._through(closing), after.partition(closing)[2]
        else:
            value = self._refer(Constraint("json_schema", tool.schema_of(key), tool.field))
        return f"{self._literal(before.replace('$key', key))} ({value}) {self._literal(after)}"

    def _through(self, mark: str) -> str:
        """Any text, and then a mark. The parser cannot tell a special token from its letters."""
        spelled = self._rule(f"TEXT {quoted(mark)}", "[lazy]")
        return f"({spelled} | TEXT {self._literal(mark)})" if self._is_special(mark) else spelled

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((options, body), f"rule{len(self._rules)}")

    def _refer(self, constraint: Constraint) -> str:
        name = f"part{len(self.named)}"
        self.named[name] = constraint
        return f"@{name}"


def _fits_pairs(tool: Tool) -> bool:
    return (
        tool.is_flat
        and all(map(_PLAIN_KEY.fullmatch, tool.parameters))
        and not _ROOTED_REFERENCE.search(json.dumps(tool.schema))
    )
