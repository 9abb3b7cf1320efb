"""Gated DeltaNet, the recurrent mixer of Qwen3.5. `ftops.ops.Ops.delta_rule` has its formula."""

from collections.abc import Iterator
from typing import Literal

from ftcluster.spec.mixer import Mixer
from ftcluster.spec.weights import Norm, Split, Weight, norm_weights, projection

MOST_KEY_SIZE = 256  # which a warp holds in its registers


class GatedDeltaNet(Mixer):
    kind: Literal["delta"] = "delta"
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    convolution: int  # its width, in tokens
    norm: Norm  # of each head's result
    # Value head h has key head h % key_heads. Otherwise neighbouring value heads share one.
    tiled: bool = False
    log_rates: bool = True  # `rates` holds ln(-rate), and otherwise the rate of decay itself

    def weights(self, hidden: int) -> Iterator[Weight]:
        keys, heads = self.key_heads * self.key_size, self.value_heads
        values = heads * self.value_size
        of_keys = Split.WHOLE if self.tiled else Split.OUTPUTS
        convolved = (
            ("query", keys, of_keys),
            ("key", keys, of_keys),
            ("value", values, Split.OUTPUTS),
        )
        for name, size, split in convolved:
            yield from projection(name, (size, hidden), split, bias=False)
            yield Weight(f"{name}_taps.weight", (size, self.convolution), split, fewest_bits=32)
        yield from projection("output_gate", (values, hidden), Split.OUTPUTS, bias=False)
        yield Weight("beta.weight", (heads, hidden), Split.OUTPUTS)
        yield Weight("alpha.weight", (heads, hidden), Split.OUTPUTS)
        yield Weight("alpha_bias.weight", (heads,), Split.OUTPUTS)
        yield Weight("rates.weight", (heads,), Split.OUTPUTS)
        yield from norm_weights("value_norm", self.norm, self.value_size)
        yield from projection("output", (hidden, values), Split.INPUTS, bias=False)

    @property
    def divided(self) -> dict[str, int]:
        heads = self.value_heads if self.tiled else self.key_heads
        return {f"{heads} recurrent heads": heads}

    def key_heads_on(self, ranks: int) -> int:
        return self.key_heads if self.tiled else self.key_heads // ranks

    def context_flops(self, context: int) -> int:
        return 7 * self.value_heads * self.key_size * self.value_size

    def state_bytes(self, ranks: int) -> int:
        """The convolution's last inputs, and a matrix for each head, in float32."""
        values = self.value_heads // ranks * self.value_size
        channels = 2 * self.key_heads_on(ranks) * self.key_size + values
        return 4 * ((self.convolution - 1) * channels + values * self.key_size)
