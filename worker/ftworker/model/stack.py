"""A run of layers, each with its KV cache. On a CPU, the first step is taped for the others."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ftops.cpu import CpuOps
from ftops.tape import Tape
from ftworker.model.batch import Batch, Context, Reduce, SampledPositions
from ftworker.model.decoder import Decoder
from ftworker.model.layer import Layer


class Stack:
    """`progressed` is called after each layer. A tape keeps the `reduce` of its first step."""

    def __init__(
        self,
        decoder: Decoder,
        layers: Sequence[tuple[Layer, Tensor]],
        progressed: Callable[[], None],
    ) -> None:
        self._decoder, self._layers, self._progressed = decoder, layers, progressed
        self._tape: Tape | None = None

    def forward(
        self, x: Tensor, batch: Batch, reduce: Reduce, kept: SampledPositions | None = None
    ) -> Tensor:
        """Run the residual stream through the layers. `kept` is for a stack of one."""
        ops, inputs = self._decoder.ops, (x, batch.rotary_positions, *batch.paging)
        if kept or not isinstance(ops, CpuOps):
            return self._run(x, batch, reduce, self._progressed, kept)
        if self._tape:
            return self._tape.replay(inputs)
        with ops.recording(inputs) as tape:
            x = self._run(x, batch, tape.noting(reduce), tape.noting(self._progressed))
        tape.finish(x)
        self._tape = tape
        return x

    def _run(
        self,
        x: Tensor,
        batch: Batch,
        reduce: Reduce,
        progressed: Callable[[], None],
        kept: SampledPositions | None = None,
    ) -> Tensor:
        rotations = self._decoder.rotations((layer for layer, _ in self._layers), batch)
        context = Context(batch.paging, rotations, reduce, kept)
        for layer, cache in self._layers:
            x = layer.forward(x, cache, context)
            progressed()
        return x
