"""Gemma 4's inputs for each layer. The embedding makes them, and they travel with the stream."""

from collections.abc import Iterator

from ftcluster.records import Frozen
from ftcluster.spec.mlp import Activation
from ftcluster.spec.weights import Norm, Split, Weight, norm_weights, projection


class LayerInputs(Frozen):
    """norm(source(embedding)) + scale * table[token], cut into `count` inputs."""

    count: int
    size: int
    norm: Norm
    scale: float

    def weights(self, vocabulary: int, hidden: int) -> Iterator[Weight]:
        width = self.count * self.size
        yield Weight("input_table.weight", (vocabulary, width), fewest_bits=8)
        yield Weight("input_source.weight", (width, hidden), fewest_bits=8)
        yield from norm_weights("input_norm", self.norm, self.size)


class InputBranch(Frozen):
    """x += norm(output(activation(gate(x)) * the layer's input)), alike on every rank."""

    size: int
    activation: Activation
    norm: Norm

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield from projection("input_gate", (self.size, hidden), Split.WHOLE, bias=False)
        yield from projection("input_output", (hidden, self.size), Split.WHOLE, bias=False)
        yield from norm_weights("input_post_norm", self.norm, hidden)
