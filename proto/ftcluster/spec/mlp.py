"""The MLP of most layers: down(activation(up(x))), or gated, down(activation(gate(x)) * up(x))."""

from collections.abc import Iterator
from typing import Literal

from ftcluster.records import Frozen
from ftcluster.spec.weights import Split, Weight, projection

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]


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
