"""A stage's share of the model: perhaps the embedding, a run of layers, and perhaps the head."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ftcluster.linux import return_freed_memory
from ftops.ops import Matrix, Rotation
from ftworker.model.batch import Batch
from ftworker.model.layer import Layer
from ftworker.model.parts import Parts


class Embedding:
    def __init__(self, parts: Parts, table: Matrix) -> None:
        self.ops, self.table = parts.ops, table
        self.project = parts.optional_matrix("project_in")
        self.positions = parts.optional_matrix("positions")
        self.norm = parts.norm("embedding_norm")

    def forward(self, batch: Batch) -> Tensor:
        x = self.ops.embed(self.table, batch.tokens)
        if self.project:
            x = self.ops.linear(x, self.project, torch.float32)
        if self.positions:
            x += self.ops.embed(self.positions, batch.paging.positions)
        return self.ops.norm(x, self.norm, torch.float32) if self.norm else x


class Head:
    def __init__(self, parts: Parts, matrix: Matrix) -> None:
        self.ops, self.matrix = parts.ops, matrix
        self.working = parts.ops.working_dtype(parts.dtype)
        self.norm = parts.norm("final_norm")
        self.project = parts.optional_matrix("project_out")

    def forward(self, x: Tensor) -> Tensor:
        """The logits that follow the given positions of the residual stream."""
        if self.norm:
            x = self.ops.norm(x, self.norm, self.working)
        if self.project:
            x = self.ops.linear(x, self.project, self.working)
        return self.ops.linear(x, self.matrix, torch.float32)


class Decoder:
    """Holds the weights of one model on one rank, and keeps them from one role to the next."""

    def __init__(self, parts: Parts) -> None:
        self.ops, self.spec = parts.ops, parts.spec
        self.layers: dict[int, Layer] = {}
        self.embedding: Embedding | None = None
        self.head: Head | None = None
        self._tables: dict[str, Matrix] = {}  # a tied head is the embedding's own table
        self._frequencies = torch.tensor(
            self.spec.rotary.frequencies if self.spec.rotary else (), device=self.ops.device
        )

    def load(self, parts: Parts, report: Callable[[float], None] = lambda _: None) -> None:
        """Take up a role. What it does not need is freed before anything new is read."""
        role = parts.role
        tables = [name for name in ("embedding", "head") if parts.has(name)]
        embeds = role.rank == 0 and role.layers.start == 0
        samples = role.rank == 0 and role.layers.stop == self.spec.layers
        self.embedding = self.embedding if embeds else None
        self.head = self.head if samples else None
        self._tables = {name: table for name, table in self._tables.items() if name in tables}
        self.layers = {index: layer for index, layer in self.layers.items() if index in role.layers}

        for name in tables:
            self._tables[name] = self._tables.get(name) or parts.matrix(name)
        for done, index in enumerate(role.layers, 1):
            kept = self.layers.pop(index, None)  # and put back, so that the layers stay in order
            self.layers[index] = kept or Layer(parts, index)
            return_freed_memory()  # or the copies made for packing pile up, to 40% of the weights
            report(done / len(role.layers))
        if embeds:
            self.embedding = self.embedding or Embedding(parts, self._tables["embedding"])
        if samples:
            self.head = self.head or Head(parts, self._tables[tables[-1]])

    def rotation(self, batch: Batch) -> Rotation | None:
        if not (rotary := self.spec.rotary):
            return None
        angles = self.ops.angles(batch.rotary_positions, self._frequencies, rotary.scale)
        return Rotation(angles, rotary.stride)
