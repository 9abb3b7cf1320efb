"""Runs rows through a loaded decoder and its KV cache."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from ftcluster.steps import Activations, Pick, Row
from ftworker.history import History
from ftworker.model.batch import make_batch
from ftworker.model.decoder import Decoder
from ftworker.model.sampler import pick

# Logits are large, so a long prompt that is being scored passes the head in pieces.
_HEAD_ROWS = 256


class Ranks(Protocol):
    """The collectives among a stage's workers."""

    size: int

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite x with rank 0's."""

    def reduce(self, x: Tensor) -> Tensor:
        """Overwrite x with the sum of all ranks'."""


class Alone:
    size = 1

    def broadcast(self, x: Tensor) -> Tensor:
        return x

    def reduce(self, x: Tensor) -> Tensor:
        return x


class Runner:
    """Lives for one plan. `blocks` is the KV capacity, which may be less than was asked for.

    `step_tokens` and `step_rows` bound a step, and `max_context` bounds a sequence.
    `progressed` is called after each layer, to show that the step is not stuck.
    """

    def __init__(
        self,
        decoder: Decoder,
        *,
        blocks: int,
        step_tokens: int,
        step_rows: int,
        max_context: int,
        ranks: Ranks,
        progressed: Callable[[], None] = lambda: None,
    ) -> None:
        self._decoder, self._ops, self._spec = decoder, decoder.ops, decoder.spec
        self._ranks, self._progressed = ranks, progressed
        self.blocks = blocks
        spec = decoder.spec
        shape = (blocks, spec.kv_heads // ranks.size, spec.head_size)
        dtype = getattr(torch, spec.dtype)
        self._caches = [self._ops.new_cache(*shape, dtype) for _ in decoder.layers]

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            for cache in self._caches:
                cache[target] = cache[source]

    def forward(self, rows: list[Row], activations: Activations | None) -> Activations:
        """Run a stage that is not the last, or a rank that is not the first."""
        return self._run(rows, activations)[0].cpu().numpy()

    def sample(
        self, rows: list[Row], activations: Activations | None, histories: Mapping[int, History]
    ) -> list[Pick]:
        """Run the last stage, and pick after each sampled position, in the order of the rows."""
        head = self._decoder.head
        assert head is not None
        x, sampled = self._run(rows, activations)
        targets = [
            (histories[row.sequence], position + 1)
            for row in rows
            for position in range(row.end - row.samples, row.end)
        ]
        picks = []
        for at in range(0, len(targets), _HEAD_ROWS):
            logits = head.forward(x.index_select(0, sampled[at : at + _HEAD_ROWS]))
            picks += pick(self._ops, logits, targets[at : at + _HEAD_ROWS])
            self._progressed()
        return picks

    def _run(self, rows: list[Row], activations: Activations | None) -> tuple[Tensor, Tensor]:
        device = self._ops.device
        batch = make_batch(self._spec, rows, device)
        if self._decoder.embedding:
            x = self._decoder.embedding.forward(batch)
        elif activations is not None:
            x = torch.tensor(activations, device=device)
        else:
            x = torch.empty(len(batch.tokens), self._spec.hidden_size, device=device)
        x = self._ranks.broadcast(x)
        x = self._decoder.forward(x, batch, self._caches, self._ranks.reduce, self._progressed)
        return x, batch.sampled
