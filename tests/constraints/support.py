"""Grammars over a small vocabulary, and outputs that wander through them."""

import itertools
import time

from ftcluster.matching import Vocabulary
from ftcoord.api.constraints import Constraint
from ftcoord.api.grammar_check import Job, compile_job
from ftworker.grammars import Grammars, Matcher

# Every byte of UTF-8, tokens that span several of a grammar's parts, and ids that spell nothing.
_LONGER = [b'{"', b'":', b'","', b'"}', b"}]", b"ab", b"12", b"  ", b"\n  ", b"true", b"\xa0\xe5"]
_TOKENS = [*(bytes([byte]) for byte in range(255)), *_LONGER, b"<turn>", b"<end>", b"", b""]
TURN, END = _TOKENS.index(b"<turn>"), _TOKENS.index(b"<end>")
VOCABULARY = Vocabulary(_TOKENS, frozenset([TURN, END]), frozenset([END]))
GRAMMARS = Grammars(VOCABULARY, time.thread_time)

_WEIGHTS = [30 if token[-1:] in b'"]},:@' else 1 if token.isascii() else 0.1 for token in _TOKENS]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def nested(depth):
    return record(a=nested(depth - 1)) if depth else {"type": "integer"}


def compiled(value, kind="json_schema", vocabulary=VOCABULARY):
    return compile_job(
        Job("start: @a", {"a": Constraint(kind, value, "field")}, "whole"), vocabulary
    )


def allowed(mask):
    bits = bin(int.from_bytes(mask, "little"))[:1:-1]
    return list(itertools.compress(itertools.count(), map(int, bits)))


def draw(mask, rng):
    """An allowed token, most often one that closes something."""
    tokens = allowed(mask)
    return rng.choices(tokens, [_WEIGHTS[token] for token in tokens])[0]


def wander(grammar, rng, limit=400):
    """The text of a random output, or None if it does not end in time."""
    matcher, output = Matcher(GRAMMARS, grammar, ()), []
    while len(output) < limit:
        if (token := draw(matcher.mask(output, (), True), rng)) == END:
            return b"".join(_TOKENS[token] for token in output).decode()
        output.append(token)
    return None


def admits(grammar, text):
    """Whether a grammar allows this whole text."""
    matcher, tokens = GRAMMARS.start(grammar), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
