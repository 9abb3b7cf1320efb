"""llguidance's view of a model. The coordinator checks a grammar just as a worker will run it."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

STACK_BYTES = 16 << 20  # for a thread that compiles grammars, which llguidance does by recursion

# A verbose error would quote the output so far.
_LIMITS = LLParserLimits(verbose_errors=False)
_WORDING = {
    "<non-verbose/>": "",
    "NoExtensionBias": "no token can come next",
    "oneOf constraints are not supported.": "a value could meet two branches of a oneOf.",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Use anyOf",
}


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[bytes]  # for each logit, the text that it adds. Empty: no grammar can allow it
    special: frozenset[int]  # these are no text: a grammar must name them
    end_ids: frozenset[int]  # the model's own

    def encode(self) -> bytes:
        lists = [len(token) for token in self.tokens], sorted(self.special), sorted(self.end_ids)
        return array("i", chain(map(len, lists), *lists)).tobytes() + b"".join(self.tokens)

    @classmethod
    def decode(cls, data: bytes) -> Vocabulary:
        edges = list(accumulate([4 * count for count in array("i", data[:12])], initial=12))
        lengths, special, end_ids = (array("i", data[a:b]) for a, b in pairwise(edges))
        tokens = [data[a:b] for a, b in pairwise(accumulate(lengths, initial=edges[-1]))]
        return cls(tokens, frozenset(special), frozenset(end_ids))

    @property
    def complete(self) -> int:
        """An id past the logits, which a mask holds wherever the output may end.

        It is the only end id that llguidance knows, since each request has its own.
        """
        return len(self.tokens)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        """It takes tenths of a second to build, with the GIL held."""
        # This has no way to encode text, so every grammar must set `no_forcing`.
        described: Any = SimpleNamespace(
            is_tokenizer_wrapper=True,
            tokens=[*self.tokens, b"<|complete|>"],
            special_token_ids=[*self.special, self.complete],
            eos_token_id=self.complete,
            bos_token_id=None,
        )
        return LLTokenizer(described)

    def matcher(self, grammar: str) -> LLMatcher:
        """It never raises: see `trouble`."""
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)


def trouble(matcher: LLMatcher) -> str:
    """The matcher's error as one line. Empty if it has none."""
    error = matcher.get_error()
    for theirs, ours in _WORDING.items():
        error = error.replace(theirs, ours)
    return " ".join(error.split())[:500]
