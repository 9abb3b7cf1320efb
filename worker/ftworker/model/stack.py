"""A run of layers, each with its KV cache. On a CPU, the first step is taped for the others."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ftops.cpu import CpuOps
from ftops.tape import Tape
from ftworker.model.batch import Batch, Context, Reduce, SampledPositions, unreduced
from ftworker.model.decoder import Decoder


def unwatched() -> None:
    """The `progressed` of a step that is too short to be taken for stuck."""


class Stack:
    """`progressed` is called after each layer. A tape keeps the `reduce` of its first step."""

    def __init__(
        self,
        decoder: Decoder,
        layers: Sequence[int],
        caches: Mapping[int, Tensor],
        progressed: Callable[[], None],
    ) -> None:
        self._decoder, self._caches, self._progressed = decoder, caches, progressed
        self._layers = {index: decoder.layers[index] for index in layers}
        self._tape: Tape | None = None

    def forward(
        self, stream: Tensor, batch: Batch, reduce: Reduce, kept: SampledPositions | None = None
    ) -> Tensor:
        """Run the stream through the layers. `kept` is for a stack of one."""
        spec = self._decoder.spec
        if not spec.embedding.layer_inputs:
            return self._taped(stream, {}, batch, reduce, kept)
        x, rest = stream.tensor_split([spec.hidden_size], dim=1)
        by_layer = rest.chunk(len(spec.layers), dim=1)
        inputs = {index: by_layer[index].contiguous() for index in self._layers}
        x = self._taped(x.contiguous(), inputs, batch, reduce, kept)
        return torch.cat([x, rest.index_select(0, kept.tokens) if kept else rest], dim=1)

    def _taped(
        self,
        x: Tensor,
        inputs: Mapping[int, Tensor],
        batch: Batch,
        reduce: Reduce,
        kept: SampledPositions | None,
    ) -> Tensor:
        def run(x: Tensor, reduce: Reduce, progressed: Callable[[], None]) -> Tensor:
            rotations = self._decoder.rotations(self._layers.values(), batch)
            context = Context(batch.paging, rotations, reduce, kept)
            for index, layer in self._layers.items():
                x = layer.forward(x, inputs.get(index), self._caches[index], context)
                progressed()
            return x

        ops = self._decoder.ops
        if kept or not isinstance(ops, CpuOps):
            return run(x, reduce, self._progressed)
        indices = batch.rotary_positions, batch.rotary_tables, *batch.paging.tensors
        variables = x, *indices, *inputs.values()
        if self._tape:
            return self._tape.replay(variables)
        with ops.recording(variables) as tape:
            x = run(
                x,
                reduce if reduce is unreduced else tape.noting(reduce),
                unwatched if self._progressed is unwatched else tape.noting(self._progressed),
            )
        tape.finish(x)
        self._tape = tape
        return x
