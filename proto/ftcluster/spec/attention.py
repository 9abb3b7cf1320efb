"""The mixer of most layers: attention over cached keys and values."""

from collections.abc import Iterator
from typing import Literal

from ftcluster.spec.mixer import Mixer
from ftcluster.spec.positions import Growth
from ftcluster.spec.weights import Norm, Split, Weight, norm_weights, projection


class Attention(Mixer):
    kind: Literal["attention"] = "attention"
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of q·k
    window: int = 0  # how many keys a query sees, or 0 for all
    growth: Growth | None = None
    alibi_slopes: tuple[float, ...] | None = None  # for each head
    sinks: bool = False  # each head has one more score in its softmax, which no value goes with
    head_norm: Norm | None = None  # of each head's query and key
    value_norm: Norm | None = None  # of each head's value, with no weight
    gated: bool = False  # each head's query is followed by a gate, whose sigmoid scales its output
    qkv_bias: bool = False
    output_bias: bool = False

    def weights(self, hidden: int) -> Iterator[Weight]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        has_keys = self.cache_of is None
        outputs = {"query": 2 * queries if self.gated else queries}
        if has_keys:
            outputs |= {"key": keys, "value": keys}
        for name, size in outputs.items():
            yield from projection(name, (size, hidden), Split.OUTPUTS, bias=self.qkv_bias)
        yield from norm_weights("query_norm", self.head_norm, self.head_size)
        if has_keys:
            yield from norm_weights("key_norm", self.head_norm, self.head_size)
        if self.sinks:
            yield Weight("sinks.weight", (self.heads,), Split.OUTPUTS)
        yield from projection("output", (hidden, queries), Split.INPUTS, bias=self.output_bias)

    @property
    def divided(self) -> dict[str, int]:
        return {f"{self.heads} heads": self.heads, f"{self.kv_heads} KV heads": self.kv_heads}

    def context_flops(self, context: int) -> int:
        return 4 * context * self.heads * self.head_size

    def reach(self, context: int) -> int:
        return min(context, self.window or context)

    def cache_shape(self, ranks: int) -> tuple[int, int, int] | None:
        return (2, self.kv_heads // ranks, self.head_size) if self.cache_of is None else None
