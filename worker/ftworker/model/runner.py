"""Runs rows through a loaded decoder and its KV cache."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ftcluster.drafts import FREE_ROWS
from ftcluster.spec import blocks_for
from ftcluster.steps import Activations, Row, SampledToken
from ftops.cuda import CudaOps
from ftops.cuda_device import Gpu
from ftworker.history import History
from ftworker.kv.store import StageBlocks
from ftworker.model.activations import export_stream, import_stream
from ftworker.model.batch import (
    Batch,
    SampledPositions,
    index_rows,
    sampled_rows,
    sampled_tokens,
    unreduced,
)
from ftworker.model.capacity import fit_blocks, largest_step
from ftworker.model.decoder import Decoder
from ftworker.model.graphs import Graph, capture_graphs
from ftworker.model.kv_cache import KvCache
from ftworker.model.sampler import Sampler, Target
from ftworker.model.stack import Stack, unwatched
from ftworker.model.transfers import transfers_for


class Ranks(Protocol):
    """The collectives among a stage's workers."""

    size: int

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite x with rank 0's."""

    def reduce(self, x: Tensor) -> Tensor:
        """Overwrite x with the sum of all ranks'."""

    def barrier(self) -> None:
        """Wait until all ranks are here."""


class Alone:
    size = 1

    def broadcast(self, x: Tensor) -> Tensor:
        return x

    reduce = staticmethod(unreduced)

    def barrier(self) -> None:
        pass


# Is shown the logits of a step's targets.
Observer = Callable[[Tensor, list[Target]], None]
# From logits, the stream that they came from, and their targets, to those to sample from.
Adjuster = Callable[[Tensor, Tensor, list[Target]], Tensor]


class _Stream(NamedTuple):
    x: Tensor  # the residual stream: of every token, or at the model's end, of those sampled
    sums: Tensor | None = None  # of each token's stream, if x leaves some out


class Runner:
    """Lives for one plan. `blocks` is the KV capacity, which may be less than was asked for.

    `step_tokens` and `step_rows` bound a step, and `max_context` bounds a sequence.
    `slots` is the number of recurrent states, and `kept` holds the blocks that outlive the plan.
    `progressed` is called after each layer, to show that the step is not stuck.

    `not_finite` lists the sequences whose prefill held NaN or infinity in the latest `sample`.
    Attention multiplies hidden values by zero, so a NaN also spoils the tokens just before it. A
    chunk must therefore fail before its blocks reach the prefix cache, though it samples nothing.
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
        slots: int = 0,
        kept: StageBlocks | None = None,
        progressed: Callable[[], None] = unwatched,
        observer: Observer | None = None,
    ) -> None:
        self._decoder, self._ops, self._spec = decoder, decoder.ops, decoder.spec
        self._progressed, self._rank_count = progressed, ranks.size
        self._slots, self._kept, self._observer = slots, kept, observer
        self.not_finite: list[int] = []
        self._ends_model = len(self._spec.layers) - 1 in decoder.layers
        gpu = decoder.ops.gpu if isinstance(decoder.ops, CudaOps) else None
        self._transfers = transfers_for(decoder.ops)
        # float32 on a CPU, where the output's bits must not depend on the split.
        self._hop_dtype = self._ops.working_dtype(getattr(torch, self._spec.dtype))
        self._graphs: list[Graph] = []
        # The warm-up makes no collectives, so a rank that fails in it leaves no other waiting.
        self._ranks: Ranks = Alone()
        if gpu:
            self.blocks = self._fit(gpu, blocks, step_tokens, step_rows, max_context)
        else:
            self.blocks = blocks
            self._allocate(blocks + 1, slots, kept)
        self._ranks = ranks
        if gpu and ranks.size > 1:  # ranks capture together, so not in one's own attempts to fit
            ranks.barrier()
            self._capture(gpu, self.blocks, step_tokens, max_context)

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            self._cache.copy_block(source, target)

    def copy_states(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            self._cache.copy_state(source, target)

    def forward(self, rows: list[Row], activations: Activations | None) -> Activations:
        """Run a stage that is not the last, or a rank that is not the first."""
        return export_stream(self._run(rows, activations).x, self._hop_dtype, self._transfers)

    def sample(
        self, rows: list[Row], activations: Activations | None, histories: Mapping[int, History]
    ) -> list[SampledToken]:
        """Run the last stage, and sample where the rows ask for it, in the order of the rows."""
        head = self._decoder.head
        assert head is not None

        def observed(x: Tensor, targets: list[Target]) -> Tensor:
            logits = head.forward(x)
            if self._observer:
                self._observer(logits, targets)
            return logits

        x, sums = self._run(rows, activations)
        targets = [
            Target(histories[row.sequence], row.end - back + 1)
            for row in rows
            for back in range(row.samples, 0, -1)
        ]
        sampler = Sampler(self._ops, observed, self._transfers, self._progressed)
        queued = sampler.queue(x, targets)
        if sums is None:
            self.not_finite, results = [], self._transfers.download(*queued)
        else:
            sums, *results = self._transfers.download(sums, *queued)
            self.not_finite = _not_finite(rows, sums)
        return sampler.read(targets, results)

    def predict(
        self, rows: list[Row], histories: list[History], adjust: Adjuster
    ) -> list[SampledToken]:
        """As a draft model: sample each history's next token."""
        head = self._decoder.head
        assert head is not None

        def adjusted(x: Tensor, targets: list[Target]) -> Tensor:
            return adjust(head.forward(x), x, targets)

        pairs = zip(rows, histories, strict=True)
        targets = [Target(history, len(history.tokens)) for row, history in pairs if row.samples]
        sampler = Sampler(self._ops, adjusted, self._transfers, self._progressed)
        if len(targets) < sum(len(row.tokens) for row in rows) <= FREE_ROWS:
            # Leaving so few tokens out of the last layer would take longer than running them.
            (sampled,) = self._transfers.upload(sampled_tokens(rows))
            whole = [row._replace(samples=len(row.tokens)) for row in rows]
            x = self._run(whole, None).x.index_select(0, sampled)
        else:
            x = self._run(rows, None).x
        queued = sampler.queue(x, targets)
        return sampler.read(targets, self._transfers.download(*queued))

    def _run(self, rows: list[Row], activations: Activations | None) -> _Stream:
        tokens = sum(len(row.tokens) for row in rows)
        width = max(len(row.blocks) for row in rows)
        graph = next((graph for graph in self._graphs if graph.holds(tokens, width)), None)
        batch = graph.load(rows) if graph else self._upload(rows)
        if self._decoder.embedding:
            x = self._decoder.embedding.forward(batch)[:tokens]
        elif activations is not None:
            x = import_stream(activations, self._ops.device)
        else:
            x = torch.empty(tokens, self._spec.stream_size, device=self._ops.device)

        if not self._ends_model or sum(row.samples for row in rows) == tokens:
            return _Stream(graph.replay(x) if graph else self._all_layers(x, batch))
        (sampled,) = self._transfers.upload(sampled_tokens(rows))
        if graph:
            x = graph.replay(x)
            return _Stream(x.index_select(0, sampled), x.sum(1))
        reduce = self._ranks.reduce
        x = self._earlier.forward(self._ranks.broadcast(x), batch, reduce)
        sums = x.sum(1)
        kept = SampledPositions(sampled, self._upload(sampled_rows(rows)).paging)
        x = self._last.forward(x, batch, reduce if len(sampled) else unreduced, kept)
        if not len(sampled):  # a result must mean that every rank has stored its keys
            reduce(x.new_zeros(1))
        return _Stream(x, sums)

    def _all_layers(self, x: Tensor, batch: Batch) -> Tensor:
        return self._all.forward(self._ranks.broadcast(x), batch, self._ranks.reduce)

    def _upload(self, rows: list[Row]) -> Batch:
        return Batch.of(self._transfers.upload(*index_rows(self._spec, rows)), rows)

    def _allocate(self, blocks: int, slots: int, kept: StageBlocks | None = None) -> None:
        layers, dtype = self._decoder.layers, getattr(torch, self._spec.dtype)
        self._cache = KvCache(self._ops, layers, blocks, slots, dtype, kept)
        indices, caches = list(layers), self._cache.of
        self._all, self._earlier, self._last = (
            Stack(self._decoder, run, caches, self._progressed)
            for run in (indices, indices[:-1], indices[-1:])
        )

    def _fit(self, gpu: Gpu, wanted: int, tokens: int, rows: int, max_context: int) -> int:
        """Allocate as many of the wanted blocks as fit, and capture the graphs."""

        def run(spare_block: int) -> None:
            step, histories = largest_step(tokens, rows, max_context, spare_block)
            if self._decoder.head:
                self.sample(step, None, histories)
            else:
                self.forward(step, None)

        def prepare(blocks: int) -> None:
            self._graphs = []
            self._allocate(0, 0)
            gpu.release_memory()  # of an earlier plan, or an attempt that was too large
            # The last block and the last slot are the spares.
            self._allocate(blocks + 1, self._slots + 1, self._kept if blocks else None)
            if not blocks:  # memory is still free, and no graph has fixed a choice of kernel
                self._ops.warm_up(partial(run, spare_block=0))
                return
            if self._rank_count == 1:
                self._capture(gpu, blocks, tokens, max_context)
            run(spare_block=blocks)

        mixers = [layer.spec.mixer for layer in self._decoder.layers.values()]
        block_bytes = sum(mixer.block_bytes(self._spec.dtype, self._rank_count) for mixer in mixers)
        kept_bytes = self._kept.device_bytes if self._kept else 0
        return fit_blocks(gpu, wanted, max(block_bytes, 1), kept_bytes, self._rank_count, prepare)

    def _capture(self, gpu: Gpu, blocks: int, tokens: int, max_context: int) -> None:
        self._graphs = capture_graphs(
            gpu,
            self._spec,
            self._all_layers,
            spare_block=blocks,
            spare_slot=self._slots,
            step_tokens=tokens,
            table_width=blocks_for(max_context),
        )
        gpu.release_memory()


def _not_finite(rows: list[Row], sums: Tensor) -> list[int]:
    """The sequences of the rows in which an unsampled token's sum is not finite."""
    is_finite, first, found = np.isfinite(sums.numpy()), 0, []
    for row in rows:
        if not is_finite[first : first + len(row.tokens) - row.samples].all():
            found.append(row.sequence)
        first += len(row.tokens)
    return found
