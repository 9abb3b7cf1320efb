"""The MLP of most layers: down(activation(up(x))), or gated, down(activation(gate(x)) * up(x))."""

from collections.abc import Iterator
from typing import Literal

from ftcluster.records import Frozen
from ftcluster.spec.weights import Split, Weight, projection

# clamped_silu is gpt-oss's. Of a gate g it is c * sigmoid(1.702 c), with c = min(g, 7), and it also
# changes what the gate multiplies, from u to clamp(u, -7, 7) + 1.
Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "clamped_silu", "sigmoid", "tanh"]


class DenseMlp(Frozen):
    kind: Literal["dense"] = "dense"
    size: int
    activation: Activation
    gated: bool = False
    bias: bool = False

    def weights(self, hidden: int) -> Iterator[Weight]:
        for name in ("gate", "up") if self.gated else ("up",):
            yield from projection(name, (self.size, hidden), Split.OUTPUTS, bias=self.bias)
        yield from projection("down", (hidden, self.size), Split.INPUTS, bias=self.bias)

    @property
    def divided(self) -> dict[str, int]:
        return {f"MLP of {self.size}": self.size}
