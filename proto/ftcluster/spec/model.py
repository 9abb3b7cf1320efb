"""A whole model, and its weights under their canonical names and with their formats."""

from collections.abc import Iterable, Mapping
from typing import Literal

from ftcluster.formats import Floats, Format
from ftcluster.records import Dtype, Frozen
from ftcluster.spec.attention import PrefixMarks
from ftcluster.spec.ends import Embedding, Head
from ftcluster.spec.layer import LayerSpec
from ftcluster.spec.weights import Weight

Quantization = Literal["none", "int8", "int4"]


class ModelSpec(Frozen):
    vocab_size: int
    hidden_size: int
    max_positions: int
    embedding: Embedding = Embedding()
    layers: tuple[LayerSpec, ...]
    head: Head

    dtype: Dtype  # of the matrices and the KV cache; the residual stream is always float32
    quantization: Quantization = "none"
    formats: Mapping[str, Format] = {}  # by weight, where the checkpoint leaves no choice

    @property
    def prefix_marks(self) -> PrefixMarks | None:
        """All layers have the same."""
        return self.layers[0].mixer.prefix_marks

    def embedding_weights(self) -> list[Weight]:
        return self._typed("", self.embedding.weights(self.vocab_size, self.hidden_size))

    def layer_weights(self, index: int) -> list[Weight]:
        return self._typed(f"layers.{index}.", self.layers[index].weights(self.hidden_size))

    def head_weights(self) -> list[Weight]:
        table = self.embedding.table(self.vocab_size, self.hidden_size)
        return self._typed("", self.head.weights(table, self.hidden_size))

    def weights(self, layers: range | None = None, *, ends: bool = True) -> dict[str, Weight]:
        """By name: those of some layers and of the ends that they touch, or of the whole model."""
        layers = range(len(self.layers)) if layers is None else layers
        weights = self.embedding_weights() if ends and layers.start == 0 else []
        for index in layers:
            weights += self.layer_weights(index)
        if ends and layers.stop == len(self.layers):
            weights += self.head_weights()
        return {weight.name: weight for weight in weights}

    def _typed(self, scope: str, weights: Iterable[Weight]) -> list[Weight]:
        named = (weight._replace(name=scope + weight.name) for weight in weights)
        return [weight._replace(format=self._format_of(weight)) for weight in named]

    def _format_of(self, weight: Weight) -> Format:
        if len(weight.shape) == 1:
            return weight.format
        if fixed := self.formats.get(weight.name):
            widened = isinstance(fixed, Floats) and self.dtype == "float32"  # which loses nothing
            return Floats(held_as="float32") if widened else fixed
        if self.quantization == "int4" and weight.fewest_bits <= 4:
            return Floats(held_as="int4")
        if self.quantization != "none" and weight.fewest_bits <= 8:
            return Floats(held_as="int8")
        return Floats(held_as=self.dtype)
