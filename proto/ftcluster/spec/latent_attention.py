"""Multi-head latent attention, as in DeepSeek-V3.

A token is cached as one latent and one rotary key, which all the heads share. A head's key and
value are linear in the latent, so those maps are applied to its query and its result instead:

    score = (key_upᵀ plain query) · latent + rotary query · rotary key
    head  = value_up Σ softmax(score) latent
"""

from collections.abc import Iterator
from typing import Literal

from ftcluster.formats import Floats
from ftcluster.spec.mixer import Mixer
from ftcluster.spec.weights import Norm, Split, Weight, norm_weights, projection


class LatentAttention(Mixer):
    kind: Literal["latent"] = "latent"
    heads: int
    latent_size: int
    plain_size: int  # of a head's query and key, before their rotary part
    rotary_size: int
    value_size: int
    query_rank: int = 0  # of the bottleneck that the queries pass, if there is one
    scale: float  # of a score
    norm: Norm  # of the latent and the bottleneck
    bias: bool = False
    # The two maps are stored apart, and `key_up` transposed. Otherwise they alternate by head.
    split_up: bool = False

    def weights(self, hidden: int) -> Iterator[Weight]:
        heads, latent, rank = self.heads, self.latent_size, self.query_rank
        if rank:
            yield from projection("query_down", (rank, hidden), Split.WHOLE, bias=self.bias)
            yield from norm_weights("query_norm", self.norm, rank)
        queries = heads * (self.plain_size + self.rotary_size)
        yield from projection("query", (queries, rank or hidden), Split.OUTPUTS, bias=False)
        yield from projection("latent", (self.cached_size, hidden), Split.WHOLE, bias=self.bias)
        yield from norm_weights("latent_norm", self.norm, latent)

        shapes = {"latent_up": (heads * (self.plain_size + self.value_size), latent)}
        if self.split_up:
            shapes = {
                "key_up": (heads * latent, self.plain_size),
                "value_up": (heads * self.value_size, latent),
            }
        for name, shape in shapes.items():  # transposing a quantised matrix breaks up its blocks
            yield Weight(f"{name}.weight", shape, Split.OUTPUTS, held=Floats(held_as="float32"))
        values = heads * self.value_size
        yield from projection("output", (hidden, values), Split.INPUTS, bias=self.bias)

    @property
    def cached_size(self) -> int:
        return self.latent_size + self.rotary_size

    @property
    def divided(self) -> dict[str, int]:
        return {f"{self.heads} heads": self.heads}

    def context_flops(self, context: int) -> int:
        return 2 * context * self.heads * (self.cached_size + self.latent_size)

    def cache_shape(self, ranks: int) -> tuple[int, int, int]:
        """Every rank holds all of it."""
        return 1, 1, self.cached_size
