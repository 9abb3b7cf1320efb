"""The mixer of most layers: attention over cached keys and values."""

from collections.abc import Iterator, Sequence
from typing import Literal

from ftcluster.records import DTYPE_BYTES, Dtype, Frozen
from ftcluster.spec.blocks import BLOCK_TOKENS
from ftcluster.spec.weights import Norm, Split, Weight, norm_weights, projection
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


class Attention(Frozen):
    kind: Literal["attention"] = "attention"
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of q·k
    window: int = 0  # how many keys a query sees, or 0 for all
    rotary: Rotary | None = None
    alibi_slopes: tuple[float, ...] | None = None  # for each head
    prefix_marks: PrefixMarks | None = None
    head_norm: Norm | None = None  # of each head's query and key
    qkv_bias: bool = False
    output_bias: bool = False

    def weights(self, hidden: int) -> Iterator[Weight]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        for name, outputs in (("query", queries), ("key", keys), ("value", keys)):
            yield from projection(name, (outputs, hidden), Split.OUTPUTS, bias=self.qkv_bias)
        yield from norm_weights("query_norm", self.head_norm, self.head_size)
        yield from norm_weights("key_norm", self.head_norm, self.head_size)
        yield from projection("output", (hidden, queries), Split.INPUTS, bias=self.output_bias)

    @property
    def divided(self) -> dict[str, int]:
        """The sizes that a stage's ranks divide, by how a message names them."""
        return {f"{self.heads} heads": self.heads, f"{self.kv_heads} KV heads": self.kv_heads}

    def block_bytes(self, dtype: Dtype, ranks: int) -> int:
        """The size of one block of the cache, on one rank."""
        return 2 * BLOCK_TOKENS * (self.kv_heads // ranks) * self.head_size * DTYPE_BYTES[dtype]

    def context_flops(self, context: int) -> int:
        """What a token at the end of the context costs, besides its products with the weights."""
        return 4 * context * self.heads * self.head_size
