"""Small steps on a GPU, replayed as CUDA graphs because Python cannot launch kernels fast enough.

A graph fixes addresses and shapes. So a step is padded to the next size that has a graph, and its
inputs are copied into that graph's buffers. Each padding token is a row of its own that reads and
writes only the spare KV block and slot, and no op mixes rows, so it cannot touch a real sequence.

A graph stops at each of the ranks' reductions, and the next one goes on from there. Collectives
thus run as they do in any other step, under their own timeouts, and capturing needs no peer.
"""

from array import array
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ftcluster.spec import ModelSpec
from ftcluster.steps import Row
from ftops.cuda_device import Gpu, Recorder
from ftworker.model.batch import Batch, Indices, Reduce, index_rows

# In tokens. A larger step keeps the GPU busy for longer than it takes to launch.
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)

Layers = Callable[[Tensor, Batch, Reduce], Tensor]


class Graph:
    """Runs the layers on any step of at most len(x) tokens. x is the input and then the result."""

    def __init__(
        self, gpu: Gpu, spec: ModelSpec, padding: Row, x: Tensor, sums: Tensor, tables: Tensor
    ) -> None:
        self.size = len(x)
        self._gpu, self._spec = gpu, spec
        self._x, self._sums, self._tables = x, sums, tables
        self._padding = padding
        self._pieces: list[torch.cuda.CUDAGraph] = []

        # The indices of fixed size lie together, so that one copy brings them all.
        *fixed, _ = self._index([])
        sizes = [field.size for field in fixed]
        self._fixed = torch.empty(sum(sizes), dtype=torch.int32, device=gpu.device)
        parts = zip(self._fixed.split(sizes), fixed, strict=True)
        self._batch = Batch.of([*(part.view(field.shape) for part, field in parts), tables])

    def capture(self, recorder: Recorder, layers: Layers, ranks: int) -> None:
        def run(cut: Callable[[], None]) -> None:
            def reduce(x: Tensor) -> Tensor:
                if ranks == 1:
                    return x
                self._sums.copy_(x)
                cut()
                return self._sums.clone()

            self._x.copy_(layers(self._x, self._batch, reduce))

        self.load([])
        self._pieces = recorder.record(run)

    def load(self, rows: list[Row]) -> Batch:
        """The padded batch. What earlier steps left beyond a row's blocks is never read."""
        *fixed, tables = self._index(rows)
        self._fixed.copy_(self._gpu.pin(np.concatenate(fixed, axis=None)), non_blocking=True)
        height, width = tables.shape
        self._tables[:height, :width].copy_(self._gpu.pin(tables), non_blocking=True)
        return self._batch

    def replay(self, x: Tensor, reduce: Reduce) -> Tensor:
        """Run the loaded rows. The result lasts until the next step."""
        result = self._x[: len(x)].copy_(x)
        self._pieces[0].replay()
        for piece in self._pieces[1:]:
            reduce(self._sums[: len(x)])
            piece.replay()
        return result

    def _index(self, rows: list[Row]) -> Indices:
        rows = rows + [self._padding] * (self.size - sum(len(row.tokens) for row in rows))
        indices = index_rows(self._spec, rows)
        empty_rows = np.full(self.size - len(rows), self.size, np.int32)
        return indices._replace(
            row_starts=np.concatenate([indices.row_starts, empty_rows]),
            states=np.resize(indices.states, self.size),
        )


def capture_graphs(
    gpu: Gpu,
    spec: ModelSpec,
    layers: Layers,
    *,
    ranks: int,
    spare_block: int,
    spare_slot: int,
    step_tokens: int,
    table_width: int,
) -> list[Graph]:
    """A graph for each size that a step can have, smallest first."""
    sizes = sorted({min(size, step_tokens) for size in _SIZES})
    padding = Row(-1, 0, array("i", [0]), array("i", [spare_block]), slot=spare_slot)
    x = torch.zeros(sizes[-1], spec.stream_size, device=gpu.device)
    sums = torch.zeros(sizes[-1], spec.hidden_size, device=gpu.device)
    tables = torch.zeros(sizes[-1], table_width, dtype=torch.int32, device=gpu.device)
    graphs = [Graph(gpu, spec, padding, x[:size], sums[:size], tables[:size]) for size in sizes]
    recorder = Recorder(gpu)
    for graph in reversed(graphs):  # so that the others fit in the memory of the largest
        graph.capture(recorder, layers, ranks)
    return graphs
