"""How each family of models writes a call and its reasoning.

A layout is the text itself, with these placeholders:

    $name, $arguments   the tool, and its arguments in the row's syntax
    $call, $calls       both as one JSON object, and a list of such objects
    $id, $any           a word that is of no use to us, and anything up to the next mark
    $key, $value        one argument

The parser reads a layout with any whitespace between its parts. The grammar spells it exactly.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from string import Template
from typing import Any


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, and not as a JSON object."""

    layout: str
    brackets: tuple[str, str] = ("", "")  # without them, strings are bare text between marks
    separator: str = ""
    quote: str = ""  # round a string that has no escapes
    sorted: bool = False


@dataclass(frozen=True)
class CallFormat:
    signs: tuple[str, ...]  # a template that holds all of these has this format
    layout: str
    pairs: Pairs | None = None
    between: str | None = ""  # two calls. None: a reply makes only one
    section: tuple[str, str] = ("", "")  # round all the calls of a reply
    variants: tuple[str, ...] = ()  # other layouts that the models write
    other_marks: tuple[str, ...] = ()  # that they write for a list's mark, even under a grammar
    arguments_key: str = "arguments"  # in a $call
    end: str = ""  # the token with which the model hands over to the tool

    @property
    def mark(self) -> str:
        """What announces a call. Where nothing does, the calls must be the whole answer."""
        return self.section[0] or mark_of(self.layout)

    @property
    def spelled_out(self) -> str:
        """The layout of one call, with its $call in terms of $name and $arguments."""
        call = f'{{"name": "$name", "{self.arguments_key}": $arguments}}'
        return call if "$calls" in self.layout else self.layout.replace("$call", call)

    @property
    def frame(self) -> tuple[str, str]:
        """What comes before the first of the spelled out calls, and after the last."""
        before, listed, after = self.layout.partition("$calls")
        return (f"{before}[", f"]{after}") if listed else self.section

    def head(self, name: str) -> str:
        """A call up to its arguments."""
        if "$call" in self.layout:
            name = _json(name)[1:-1]
        return Template(self.spelled_out.partition("$arguments")[0]).safe_substitute(name=name)

    @property
    def tail(self) -> str:
        return self.spelled_out.partition("$arguments")[2]

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """Calls as the model would have written them."""
        written = [
            self.head(name).replace("$id", f"call{number:05}") + self._write(arguments) + self.tail
            for number, (name, arguments) in enumerate(calls)
        ]
        between = "\n" if self.between is None else self.between
        return self.frame[0] + between.join(written) + self.frame[1]

    def _write(self, arguments: Mapping[str, Any]) -> str:
        if not (pairs := self.pairs):
            return _json(arguments)
        written = []
        for key, value in arguments.items():
            is_bare = isinstance(value, str) and (pairs.quote or not pairs.brackets[0])
            text = f"{pairs.quote}{value}{pairs.quote}" if is_bare else _json(value)
            written.append(Template(pairs.layout).substitute(key=key, value=text))
        return pairs.brackets[0] + pairs.separator.join(written) + pairs.brackets[1]


@dataclass(frozen=True)
class ThoughtFormat:
    signs: tuple[str, ...]
    opening: str
    closing: str
    lead: str = ""  # what the model writes before the opening
    gap: str = ""  # and after the closing
    answer: str = ""  # what it writes before an answer, but not before a call
    framing: tuple[str, ...] = ()  # layouts that are no part of the reasoning or the answer
    on_request: bool = False  # the signs count only in a prompt, which asks the model for this form


@cache
def parts_of(layout: str) -> tuple[str, ...]:
    """Its placeholders, marks and words."""
    return tuple(filter(None, re.split(r"(\$[a-z]+)|\s+|(?<=[>\]])|(?=[<\[])", layout)))


def mark_of(layout: str) -> str:
    first = parts_of(layout)[0]
    return "" if first.startswith("$") else first


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _deepseek(words: str) -> str:
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{words.replace(' ', space)}{bar}>"


_BEGIN, _SEP, _END = map(_deepseek, ("tool call begin", "tool sep", "tool call end"))
_SECTION = _deepseek("tool calls begin"), _deepseek("tool calls end")

HERMES = CallFormat(("<tool_call>",), "<tool_call>\n$call\n</tool_call>", between="\n")
LLAMA = CallFormat(
    ("<|start_header_id|>", "ipython"),
    "$call",
    between=None,
    variants=("<|python_tag|>$call",),
    arguments_key="parameters",
    end="<|eom_id|>",
)
GLM_4 = CallFormat(
    ("<|observation|>", "metadata"),
    "$name\n$arguments",
    between=None,
    variants=("<|assistant|>$name\n$arguments",),
    end="<|observation|>",
)
_GLM_4_5 = CallFormat(
    ("</arg_key>\n<arg_value>",),
    "<tool_call>$name\n$arguments</tool_call>",
    Pairs("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
    between="\n",
    end="<|observation|>",
)

# The first whose signs fit is the model's.
CALL_FORMATS = {
    "qwen3-coder": CallFormat(
        ("<tool_call>", "<function=", "<parameter="),
        "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        Pairs("<parameter=$key>\n$value\n</parameter>\n"),
        between="\n",
        variants=("<function=$name>\n$arguments</function>",),
    ),
    "glm-4.5": _GLM_4_5,
    "glm-4.7": replace(
        _GLM_4_5,
        signs=("<arg_key>",),
        layout="<tool_call>$name$arguments</tool_call>",
        pairs=Pairs("<arg_key>$key</arg_key><arg_value>$value</arg_value>"),
        between="",
    ),
    "gemma-4": CallFormat(
        ("<|tool_call>",),
        "<|tool_call>call:$name$arguments<tool_call|>",
        Pairs("$key:$value", ("{", "}"), ",", quote='<|"|>', sorted=True),
        end="<|tool_response>",
    ),
    "gpt-oss": CallFormat(
        ("<|channel|>", "<|message|>"),
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        between=None,
        variants=(
            "<|channel|>$id to=functions.$name$any<|message|>$arguments",
            "to=functions.$name$any<|message|>$arguments",
        ),
        end="<|call|>",
    ),
    "mistral-small": CallFormat(
        ("[TOOL_CALLS]", "[CALL_ID]"),
        "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments",
        variants=("[TOOL_CALLS]$name[ARGS]$arguments", "[TOOL_CALLS]$calls"),
    ),
    "ministral": CallFormat(
        ("[TOOL_CALLS]", "[ARGS]"),
        "[TOOL_CALLS]$name[ARGS]$arguments",
        variants=("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments", "[TOOL_CALLS]$calls"),
    ),
    "mistral-nemo": CallFormat(("[TOOL_CALLS]",), "[TOOL_CALLS]$calls", between=", "),
    "deepseek-r1": CallFormat(
        (_SEP, "```json"),
        f"{_BEGIN}function{_SEP}$name\n```json\n$arguments\n```{_END}",
        between="\n",
        section=_SECTION,
    ),
    "deepseek-v3.1": CallFormat((_SEP,), f"{_BEGIN}$name{_SEP}$arguments{_END}", section=_SECTION),
    "granite-3": CallFormat(
        ("<|tool_call|>",), "<|tool_call|>$calls", between=", ", other_marks=("<tool_call>",)
    ),
    "hermes": HERMES,
    "llama-3": LLAMA,
    "glm-4": GLM_4,
    "chatglm3": CallFormat(
        ("```python\ntool_call(",),
        "$name\n```python\ntool_call$arguments\n```",
        Pairs("$key=$value", ("(", ")"), ", "),
        between=None,
        variants=("<|assistant|>$name\n```python\ntool_call$arguments\n```",),
    ),
}

THINK = ThoughtFormat(("</think>",), "<think>", "</think>", gap="\n\n")
THOUGHT_FORMATS = {
    "gpt-oss": ThoughtFormat(
        ("<|channel|>", "<|message|>"),
        "<|channel|>analysis<|message|>",
        "<|end|>",
        gap="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        framing=("<|end|>", "<|start|>assistant", "<|channel|>$any<|message|>"),
    ),
    "gemma-4": ThoughtFormat(("<|channel>", "<channel|>"), "<|channel>thought", "<channel|>"),
    "ministral": ThoughtFormat(("[THINK]",), "[THINK]", "[/THINK]"),
    "granite-3.3": replace(
        THINK, signs=("<response>",), framing=("<response>", "</response>"), on_request=True
    ),
    "glm-4.5": replace(THINK, signs=("<|assistant|>\n<think>",), lead="\n", gap="\n"),
    "think": THINK,
    "think-opened": replace(THINK, signs=("<think>",)),
}
