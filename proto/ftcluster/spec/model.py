"""A whole model, and its weights under their canonical names and with their formats."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Literal

from ftcluster.formats import Floats, Format, HeldAs
from ftcluster.records import Dtype, Frozen
from ftcluster.spec.ends import Embedding, Head
from ftcluster.spec.layer import LayerSpec
from ftcluster.spec.positions import PrefixMarks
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
    quantization: Quantization | Literal["int5"] = "none"  # int5 is a draft's, tables included
    formats: Mapping[str, Format] = {}  # by weight, where the checkpoint leaves no choice

    @property
    def prefix_marks(self) -> PrefixMarks | None:
        """All layers have the same."""
        return self.layers[0].mixer.prefix_marks

    @property
    def long_after(self) -> int:
        """The length past which a sequence's cached keys are void, or 0: see Rotary."""
        return max(
            layer.mixer.rotary.long_after if layer.mixer.rotary else 0 for layer in self.layers
        )

    @property
    def is_recurrent(self) -> bool:
        """Whether a sequence has a state, which can be neither rolled back nor shared."""
        return any(layer.mixer.state_bytes(1) for layer in self.layers)

    @property
    def stream_size(self) -> int:
        """The values that a token takes from stage to stage."""
        inputs = self.embedding.layer_inputs
        return self.hidden_size + (inputs.count * inputs.size if inputs else 0)

    @property
    def cuts(self) -> list[int]:
        """The layers at which a stage may begin, and then the number of layers."""
        cuts = set(range(len(self.layers) + 1))
        for index, layer in enumerate(self.layers):
            if layer.mixer.cache_of is not None:
                cuts -= set(range(layer.mixer.cache_of + 1, index + 1))
        return sorted(cuts)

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
        typed = []
        for weight in weights:
            name = scope + weight.name
            format = weight.format if len(weight.shape) == 1 else self._format_of(name, weight)
            held = weight.held and _floats(self.dtype)
            typed.append(weight._replace(name=name, format=format, held=held))
        return typed

    def _format_of(self, name: str, matrix: Weight) -> Format:
        if fixed := self.formats.get(name):
            widened = isinstance(fixed, Floats) and self.dtype == "float32"  # which loses nothing
            return _floats("float32") if widened else fixed
        if self.quantization == "int4" and matrix.fewest_bits <= 4:
            return _floats("int4")
        if self.quantization != "none" and matrix.fewest_bits <= 8:
            return _floats("int5" if self.quantization == "int5" else "int8")
        return _floats("float32" if matrix.fewest_bits == 32 else self.dtype)


@cache  # a model may have a hundred thousand matrices
def _floats(held_as: HeldAs) -> Floats:
    return Floats(held_as=held_as)
