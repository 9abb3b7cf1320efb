"""The two ends of a model. Their tables are never rounded below 8 bits, since errors there tell."""

from collections.abc import Iterator

from ftcluster.records import Frozen
from ftcluster.spec.layer_inputs import LayerInputs
from ftcluster.spec.weights import Norm, Weight, norm_weights


class Embedding(Frozen):
    """norm(project_in(scale * table[token]) + positions[position])"""

    width: int | None = None  # of the table, if it must be projected to the hidden size and back
    positions: int = 0  # the rows of a table of learned positions
    norm: Norm | None = None
    scale: float = 1.0
    rounds_scale: bool = False  # to the model's dtype, as Gemma does
    layer_inputs: LayerInputs | None = None

    def table(self, vocabulary: int, hidden: int) -> Weight:
        return Weight("embedding.weight", (vocabulary, self.width or hidden), fewest_bits=8)

    def weights(self, vocabulary: int, hidden: int) -> Iterator[Weight]:
        yield self.table(vocabulary, hidden)
        if self.positions:
            yield Weight("positions.weight", (self.positions, hidden))
        if self.width:
            yield Weight("project_in.weight", (hidden, self.width))
        yield from norm_weights("embedding_norm", self.norm, hidden)
        if self.layer_inputs:
            yield from self.layer_inputs.weights(vocabulary, hidden)


class Head(Frozen):
    """table(project_out(norm(x)))"""

    norm: Norm | None
    tied: bool = False  # its table is the embedding's
    bias: bool = False
    soft_cap: float = 0.0  # a logit becomes soft_cap * tanh(logit / soft_cap)

    def weights(self, table: Weight, hidden: int) -> Iterator[Weight]:
        """`table` is the embedding's."""
        vocabulary, width = table.shape
        yield from norm_weights("final_norm", self.norm, hidden)
        if width != hidden:
            yield Weight("project_out.weight", (width, hidden))
        yield table if self.tied else table._replace(name="head.weight")
        if self.bias:
            yield Weight("head.bias", (vocabulary,))
