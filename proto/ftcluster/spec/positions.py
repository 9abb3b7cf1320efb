"""How attention tells a token's position."""

from collections.abc import Sequence

from ftcluster.records import Frozen
from ftcluster.steps import Span


class Rotary(Frozen):
    """Rotary positions, with any scaling already folded into the frequencies.

    Pair p turns channels c and c + stride of each head, where
    c = 2 * stride * (p // stride) + p % stride. So a stride of 1 pairs neighbours, and a stride
    of len(frequencies) pairs the two halves. Channels past the last pair are left alone.
    """

    frequencies: tuple[float, ...]
    stride: int
    scale: float = 1.0  # multiplies cos and sin
    # A sequence of more than `long_after` tokens takes these instead, at all of its positions.
    long_frequencies: tuple[float, ...] = ()
    long_after: int = 0


class PrefixMarks(Frozen):
    """The special ids of a model whose prompt attends in both directions (ChatGLM-6B).

    Tokens before the first `begin` id form the bidirectional span. The first of `masks` that the
    prompt holds is the anchor. Token i has the rotary positions (i, 0) inside the span and
    (anchor, i - span + 1) after it, one for each half of the rotary pairs.
    """

    begin: int
    masks: tuple[int, ...]

    def span_of(self, prompt: Sequence[int]) -> Span | None:
        """None if the prompt lacks the marks."""
        mask = next((mask for mask in self.masks if mask in prompt), None)
        if mask is None or self.begin not in prompt:
            return None
        return Span(length=prompt.index(self.begin), anchor=prompt.index(mask))


class Growth(Frozen):
    """Queries are multiplied by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int
