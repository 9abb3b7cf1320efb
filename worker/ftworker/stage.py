"""One stage for one epoch, and the early-stop rule.

A stage never decides that a sequence has ended, and never stops listening. It drops the rows of
sequences that the coordinator has stopped, and **one step in is always one step out, even if
every row was dropped**: the stages behind it and the coordinator are waiting for that step.

A Stop may come early, late or twice. It names the last step that holds its sequence, so the
sequence can be forgotten, along with the Stop, as soon as that step has passed.

A row that was sent ahead of its own token needs no Stop: it is dropped if that token is an end id.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import Protocol

import numpy as np

from ftcluster.spec import blocks_for
from ftcluster.steps import NOT_FINITE, Activations, Row, SampledToken, Step, StepResult, Stop
from ftworker.grammars import Grammars
from ftworker.history import History
from ftworker.speculation import Speculator


class Compute(Protocol):
    def copy_blocks(self, copies: list[tuple[int, int]]) -> None: ...
    def copy_states(self, copies: list[tuple[int, int]]) -> None: ...
    def forward(self, rows: list[Row], activations: Activations | None) -> Activations: ...
    def sample(
        self, rows: list[Row], activations: Activations | None, histories: Mapping[int, History]
    ) -> list[SampledToken]: ...


@dataclass
class Counters:
    steps: int = 0
    tokens_computed: int = 0
    stops_received: int = 0
    rows_skipped: int = 0
    draft_tokens: int = 0
    draft_tokens_accepted: int = 0
    busy_s: float = 0.0
    hop_s: float = 0.0
    hops: int = 0


class Stage:
    """`stop` may be called from another thread while `run` computes.

    `not_finite` names the sequences that held NaN or infinity in the latest `compute.sample`.
    """

    def __init__(
        self,
        compute: Compute,
        counters: Counters,
        *,
        last: bool,
        grammars: Grammars | None = None,
        speculator: Speculator | None = None,
        not_finite: Callable[[], Iterable[int]] = tuple,
    ) -> None:
        self._compute, self._counters, self._last = compute, counters, last
        self._grammars, self._not_finite = grammars, not_finite
        self._speculator = speculator
        self._lock = threading.Lock()
        self._finished = 0  # the number of the last step that has passed
        self.stopped: dict[int, int] = {}
        self.live: set[int] = set()
        self.histories: dict[int, History] = {}

    def stop(self, stop: Stop) -> None:
        with self._lock:
            self._counters.stops_received += len(stop.last_steps)
            self.stopped.update(stop.last_steps)
            self._release()

    def run(self, step: Step, share: Callable[[Step], None] = lambda _: None) -> Step | StepResult:
        """`share` hands the rows that remain to the stage's other ranks, which `execute` them."""
        with self._lock:
            step = self._filled_in(self._without_stopped(step))
            self.live.update(row.sequence for row in step.rows if step.number)
        share(replace(step, starts=[], activations=None))
        output = self.execute(step)
        with self._lock:
            self._finished = step.number
            self._release()
        return output

    def execute(self, step: Step) -> Step | StepResult:
        self._compute.copy_blocks(step.copies)  # a dropped row's copy may serve its twin
        self._compute.copy_states(step.state_copies)
        output = self._sample(step) if self._last else self._forward(step)
        if step.number and step.rows:
            self._counters.steps += 1
            self._counters.tokens_computed += sum(len(row.tokens) for row in step.rows)
        return output

    def _forward(self, step: Step) -> Step:
        activations = self._compute.forward(step.rows, step.activations) if step.rows else None
        return replace(step, activations=activations)

    def _sample(self, step: Step) -> StepResult:
        rows, histories = step.rows, self.histories
        for start in step.starts:
            histories[start.sequence] = History(start, self._grammars)
        sampling = [row for row in rows if row.samples]
        for row in sampling:
            histories[row.sequence].extend(row)
        result = StepResult(step.epoch, step.number, {})
        if not rows:
            return result
        speculator = self._speculator
        began = speculator.clock() if speculator else 0.0
        sampled = iter(self._compute.sample(rows, step.activations, histories))
        for row in sampling:
            self._accept(row, list(islice(sampled, row.samples)), result)
        for sequence in self._not_finite():
            result.errors.setdefault(sequence, NOT_FINITE)
        if speculator:
            speculator.propose(rows, histories, speculator.clock() - began)
            proposed = ((row.sequence, histories[row.sequence].drafts) for row in sampling)
            result.drafts = {sequence: drafts for sequence, drafts in proposed if drafts}
        return result

    def _accept(self, row: Row, sampled: list[SampledToken], result: StepResult) -> None:
        history = self.histories[row.sequence]
        count, cause = history.accept(row, sampled)
        result.sampled[row.sequence] = sampled[:count]
        if cause:
            result.errors[row.sequence] = cause
        if row.start >= len(history.start.history):
            self._counters.draft_tokens += len(sampled) - 1
            self._counters.draft_tokens_accepted += count - 1
        if self._speculator:
            self._speculator.learn(row.sequence, sampled[:count])

    def _filled_in(self, step: Step) -> Step:
        """Give the rows that were sent ahead their tokens."""
        rows = []
        for row in step.rows:
            if not row.ahead:
                rows.append(row)
            elif not (history := self.histories[row.sequence]).ended:
                start = len(history.tokens) - 1
                tokens = history.tokens[start:] + history.drafts[: len(row.tokens) - 1]
                blocks = row.blocks[: blocks_for(start + len(tokens))]
                rows.append(Row(row.sequence, start, tokens, blocks, len(tokens), *row[5:-1]))
        return replace(step, rows=rows)

    def _without_stopped(self, step: Step) -> Step:
        kept = [row.sequence not in self.stopped for row in step.rows]
        if all(kept):
            return step
        self._counters.rows_skipped += kept.count(False)
        activations = step.activations
        if activations is not None:
            activations = activations[np.repeat(kept, [len(row.tokens) for row in step.rows])]
        starts = [start for start in step.starts if start.sequence not in self.stopped]
        rows = list(compress(step.rows, kept))
        return replace(step, rows=rows, starts=starts, activations=activations)

    def _release(self) -> None:
        for sequence in [s for s, last in self.stopped.items() if last <= self._finished]:
            del self.stopped[sequence]
            self.live.discard(sequence)
            self.histories.pop(sequence, None)
            if self._speculator:
                self._speculator.forget(sequence)
