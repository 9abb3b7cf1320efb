"""Small steps on a GPU, replayed as CUDA graphs because Python cannot launch kernels fast enough.

A graph fixes addresses and shapes. So a step is padded to the next size that has a graph, and its
inputs are copied into that graph's buffers. Each padding token is a row of its own that reads and
writes only the spare KV block and slot, and no op mixes rows, so it cannot touch a real sequence.

Attention splits its keys by the width of the block tables. So each size has graphs for a few
widths, and a step takes the narrowest that holds its longest row.

Under tensor parallelism a graph holds the collectives too. NCCL then asks that all ranks capture
the same graphs in the same order, and replay the same one for a step. A replay that waits for a
lost rank ends when the group is closed.
"""

from array import array
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ftcluster.spec import ModelSpec, blocks_for
from ftcluster.steps import Row
from ftops.cuda_attention import CONTEXTS
from ftops.cuda_device import Gpu, Recorder
from ftworker.model.batch import Batch, Indices, index_rows

# In tokens. A larger step keeps the GPU busy for longer than it takes to launch.
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)

Layers = Callable[[Tensor, Batch], Tensor]


class Graph:
    """Runs the layers on any step that fits in the tables. x is the input and then the result."""

    def __init__(self, gpu: Gpu, spec: ModelSpec, padding: Row, x: Tensor, tables: Tensor) -> None:
        self.size, self._width = tables.shape
        self._gpu, self._spec = gpu, spec
        self._x, self._tables = x, tables
        self._padding = padding

        # The indices of fixed size lie together, so that one copy brings them all.
        *fixed, _ = self._index([])
        sizes = [field.size for field in fixed]
        self._fixed = torch.empty(sum(sizes), dtype=torch.int32, device=gpu.device)
        parts = zip(self._fixed.split(sizes), fixed, strict=True)
        self._batch = Batch.of([*(part.view(field.shape) for part, field in parts), tables])

    def capture(self, recorder: Recorder, layers: Layers) -> None:
        self.load([])
        self._recorder = recorder
        self._graph = recorder.record(lambda: self._x.copy_(layers(self._x, self._batch)))

    def holds(self, tokens: int, width: int) -> bool:
        return tokens <= self.size and width <= self._width

    def load(self, rows: list[Row]) -> Batch:
        """The padded batch. What earlier steps left beyond a row's blocks is never read."""
        *fixed, tables = self._index(rows)
        self._fixed.copy_(self._gpu.pin(np.concatenate(fixed, axis=None)), non_blocking=True)
        height, width = tables.shape
        self._tables[:height, :width].copy_(self._gpu.pin(tables), non_blocking=True)
        return self._batch

    def replay(self, x: Tensor) -> Tensor:
        """Run the loaded rows. The result lasts until the next step."""
        result = self._x[: len(x)].copy_(x)
        self._graph.replay()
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
    spare_block: int,
    spare_slot: int,
    step_tokens: int,
    table_width: int,
) -> list[Graph]:
    """A graph for each size and width that a step can have, smallest first."""
    sizes = sorted({min(size, step_tokens) for size in _SIZES})
    widths = sorted({table_width, *(min(blocks_for(keys), table_width) for keys in CONTEXTS)})
    padding = Row(-1, 0, array("i", [0]), array("i", [spare_block]), slot=spare_slot)
    x = torch.zeros(sizes[-1], spec.stream_size, device=gpu.device)
    tables = torch.zeros(sizes[-1] * table_width, dtype=torch.int32, device=gpu.device)
    graphs = [
        Graph(gpu, spec, padding, x[:size], tables[: size * width].view(size, width))
        for size in sizes
        for width in widths
    ]
    recorder = Recorder(gpu)
    for graph in reversed(graphs):  # so that the others fit in the memory of the largest
        graph.capture(recorder, layers)
    return graphs
