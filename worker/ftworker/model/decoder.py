"""A stage's share of the model: perhaps the embedding, a run of layers, and perhaps the head."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ftcluster.linux import return_freed_memory
from ftcluster.spec import ModelSpec, Rotary
from ftops.matrix import Matrix
from ftops.ops import Ops, Rotation
from ftworker.model.batch import Batch
from ftworker.model.layer import Layer
from ftworker.model.layer_inputs import LayerInputs
from ftworker.model.loader import Loader


class Embedding:
    def __init__(self, loader: Loader, table: Matrix) -> None:
        self.ops, self.table, spec = loader.ops, table, loader.spec.embedding
        rounded = torch.tensor(spec.scale, dtype=loader.dtype).item()
        self.scale = rounded if spec.rounds_scale else spec.scale
        self.project = loader.matrix("project_in") if spec.width else None
        self.positions = loader.matrix("positions") if spec.positions else None
        self.norm = loader.norm("embedding_norm", spec.norm)
        self.layer_inputs = LayerInputs(loader, spec.layer_inputs) if spec.layer_inputs else None

    def forward(self, batch: Batch) -> Tensor:
        """The stream: each token's hidden state, and then any inputs for the layers."""
        x = self.ops.embed(self.table, batch.tokens)
        if self.scale != 1:
            x *= self.scale
        if self.project:
            x = self.ops.linear(x, self.project, torch.float32)
        if self.positions:
            x += self.ops.embed(self.positions, batch.paging.positions)
        if self.norm:
            x = self.ops.norm(x, self.norm, torch.float32)
        if self.layer_inputs:
            x = torch.cat([x, self.layer_inputs.forward(batch.tokens, x)], dim=1)
        return x


class Head:
    def __init__(self, loader: Loader, table: Matrix) -> None:
        self.ops, self.table, self.working = loader.ops, table, loader.working
        self.hidden_size, self.soft_cap = loader.spec.hidden_size, loader.spec.head.soft_cap
        self.norm = loader.norm("final_norm", loader.spec.head.norm)
        self.project = loader.matrix("project_out") if loader.spec.embedding.width else None

    def forward(self, x: Tensor) -> Tensor:
        """The logits that follow the given positions of the stream."""
        if x.shape[1] > self.hidden_size:
            x = x[:, : self.hidden_size].contiguous()
        if self.norm:
            x = self.ops.norm(x, self.norm, self.working)
        if self.project:
            x = self.ops.linear(x, self.project, self.working)
        if cap := self.soft_cap:
            return self.ops.linear(x.float() / cap, self.table, torch.float32, "tanh").mul_(cap)
        return self.ops.linear(x, self.table, torch.float32)


class Decoder:
    """Holds the weights of one model on one rank, and keeps them from one role to the next."""

    def __init__(self, ops: Ops, spec: ModelSpec) -> None:
        self.ops, self.spec = ops, spec
        self.layers: dict[int, Layer] = {}
        self.embedding: Embedding | None = None
        self.head: Head | None = None
        self._tables: dict[str, Matrix] = {}  # a tied head is the embedding's own table
        self._frequencies = {
            rotary: ops.constant(
                torch.tensor([rotary.frequencies, rotary.long_frequencies or rotary.frequencies])
            )
            for rotary in {layer.mixer.rotary for layer in spec.layers}
            if rotary
        }

    def load(self, loader: Loader, report: Callable[[float], None] = lambda _: None) -> None:
        """Take up a role. What it does not need is freed before anything new is read."""
        role, spec = loader.role, self.spec
        embeds = role.rank == 0 and role.layers.start == 0
        samples = role.rank == 0 and role.layers.stop == len(spec.layers)
        head_table = "embedding" if spec.head.tied else "head"
        tables = [name for name, used in (("embedding", embeds), (head_table, samples)) if used]
        self.embedding = self.embedding if embeds else None
        self.head = self.head if samples else None
        self._tables = {name: table for name, table in self._tables.items() if name in tables}
        self.layers = {index: layer for index, layer in self.layers.items() if index in role.layers}

        for name in tables:
            self._tables[name] = self._tables.get(name) or loader.matrix(name)
        for done, index in enumerate(role.layers, 1):
            kept = self.layers.pop(index, None)  # and put back, so that the layers stay in order
            self.layers[index] = kept or Layer(loader.within(f"layers.{index}"), spec.layers[index])
            return_freed_memory()  # or the copies made for packing pile up, to 40% of the weights
            report(done / len(role.layers))
        if embeds:
            self.embedding = self.embedding or Embedding(loader, self._tables["embedding"])
        if samples:
            self.head = self.head or Head(loader, self._tables[head_table])

    def rotations(self, layers: Iterable[Layer], batch: Batch) -> dict[Rotary, Rotation]:
        """A step's angles, worked out once for all the layers that have the same table."""
        rotations = {}
        for layer in layers:
            if (rotary := layer.spec.mixer.rotary) and rotary not in rotations:
                where = batch.rotary_positions, batch.rotary_tables
                angles = self.ops.angles(*where, self._frequencies[rotary], rotary.scale)
                rotations[rotary] = Rotation(angles, rotary.stride)
        return rotations
