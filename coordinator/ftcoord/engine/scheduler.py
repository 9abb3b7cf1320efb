"""Decides which rows go into each step of one epoch."""

from __future__ import annotations

import math
from array import array
from collections import OrderedDict
from dataclasses import dataclass

from ftcluster.spec import BLOCK_TOKENS, blocks_for
from ftcluster.steps import Row, Step
from ftcoord.engine.jobs import Job
from ftcoord.engine.kv_manager import KvManager, Sequence

# A step costs little more than one pass over the weights while it has no more rows than this.
_FREE_ROWS = 16
# With no stream to hold up, a step takes so many times the tokens, up to where more gain nothing.
_LONE_FACTOR, _ENOUGH_TOKENS = 4, 512


@dataclass(frozen=True)
class Pipeline:
    """What the engine needs to know of a plan."""

    epoch: int
    stages: int
    blocks: int
    max_context: int
    step_tokens: int
    overhead_tokens: float
    slots: int = 0  # for recurrent states, or 0 if the model has none
    long_after: int = 0  # a sequence that outgrows this is computed again, as a long one


def lone_budget(step_tokens: int) -> int:
    return max(step_tokens, min(_LONE_FACTOR * step_tokens, _ENOUGH_TOKENS))


def largest_step(step_tokens: int, max_running: int, longest_span: int) -> int:
    """The most tokens that a step can hold, since decodes and spans may overrun the budget."""
    return max(lone_budget(step_tokens), max_running + BLOCK_TOKENS) + _FREE_ROWS + longest_span


# One job's part in a step that is on its way, with the job's first sequence. That is no longer
# among job.sequences if the job has been retired since. A plain tuple, as a step makes hundreds.
Flight = tuple[Job, Sequence, list[Row]]


class Scheduler:
    """A running job is in `_prefills` while it has a run of tokens to send, then waits for its
    sampled token, then is in `_ready` with one token to send, and so on."""

    def __init__(
        self,
        pipeline: Pipeline,
        waiting: OrderedDict[Job, None],
        max_running: int,
        prefix_cache: bool,
    ) -> None:
        self.pipeline = pipeline
        self.kv = KvManager(pipeline.blocks, pipeline.slots)
        self.running: dict[Job, None] = {}  # oldest first
        self.running_sequences = 0
        self.in_flight: dict[int, list[Flight]] = {}
        self._waiting = waiting
        self._max_running = min(max_running, pipeline.slots or max_running)
        self._prefix_cache = prefix_cache
        self._prefills: dict[Job, int] = {}  # with the tokens that each had to compute
        self._ready: dict[Job, None] = {}
        self._prefilling_sequences = 0
        self._number = 1

    @property
    def _decoding_sequences(self) -> int:
        return self.running_sequences - self._prefilling_sequences

    def schedule(self, admissions: int) -> Step | None:
        """The next step, if there is work and room for it. It admits at most `admissions` jobs."""
        # One more step of prefill is queued, to cover the gaps between steps. A lone stage does
        # without it while streams decode, as they would get into only every other step.
        depth = self.pipeline.stages
        has_prefill = self._prefills or (admissions and self._waiting)
        if has_prefill and (depth > 1 or not self._decoding_sequences):
            depth += 1
        if len(self.in_flight) >= depth:
            return None
        step = Step(self.pipeline.epoch, self._number, [])
        flights: list[Flight] = []
        starved = self._add_decodes(step, flights)
        self._add_prefills(step, flights, 0 if starved else admissions)
        if not flights:
            return None
        self.in_flight[step.number] = flights
        self._number += 1
        return step

    def resume(self, job: Job) -> None:
        """Note that a job has a newly sampled token to send. Past its keys, it starts again."""
        if len(job.sequences[0].tokens.ids) > self._longest(job):
            job.long = True
            self.preempt(job)
        else:
            self._ready[job] = None

    def retire(self, job: Job) -> None:
        if job in self.running:
            del self.running[job]
            self.running_sequences -= job.width
            self._ready.pop(job, None)
            self._finish_prefill(job)
            for sequence in job.sequences:
                self.kv.retire(sequence)
            job.sequences = []

    def preempt(self, job: Job) -> None:
        self.retire(job)
        self._waiting[job] = None
        self._waiting.move_to_end(job, last=False)

    def outgrown(self) -> Job | None:
        """The job that has the whole cache and still cannot go on. Only beams get that far."""
        return next(iter(self._ready), None) if not self.in_flight else None

    def _add_decodes(self, step: Step, flights: list[Flight]) -> bool:
        """Add an even share of the ready jobs. Return whether one of them lacks blocks."""
        share = math.ceil(self._decoding_sequences / self.pipeline.stages)
        room = _FREE_ROWS // share - 1 if share and not self._prefills else 0
        starved = False
        for job in list(self._ready):
            if len(step.rows) >= share:
                break
            group = job.sequences
            if not group:  # preempted a moment ago
                continue
            needed = self.kv.blocks_to_advance(group)
            if needed and not self._make_room(job, needed):
                starved = True
                continue
            del self._ready[job]
            rows = []
            for sequence in group:
                if needed:
                    self.kv.advance(sequence, step.copies)
                self.kv.unshare_state(sequence, step.state_copies)
                tokens = sequence.tokens.ids[-1:]
                if room > 0 and job.lookup:
                    tokens += job.lookup.propose(sequence.tokens.ids, self._draft_room(job, room))
                    self.kv.grow(sequence, sequence.scheduled + len(tokens))
                rows.append(self._add_row(step, job, sequence, tokens, len(tokens)))
            flights.append((job, group[0], rows))
        return starved

    def _longest(self, job: Job) -> int:
        """The length up to which a job's cached keys hold."""
        pipeline = self.pipeline
        return pipeline.long_after if pipeline.long_after and not job.long else pipeline.max_context

    def _draft_room(self, job: Job, room: int) -> int:
        """Draft tokens stay within the request's length, and take only blocks that are spare."""
        (sequence,), state = job.sequences, job.state
        spare = max(0, self.kv.pool.available - self.running_sequences)
        held = (len(sequence.blocks) + spare) * BLOCK_TOKENS
        last = min(held, self._longest(job), len(state.request.prompt) + state.limit - 1)
        return min(room, last - len(sequence.tokens.ids))

    def _make_room(self, job: Job, needed: int) -> bool:
        """Preempt younger jobs, never older ones, so that the oldest always gets to its end."""
        if needed > self.kv.pool.available:
            for victim in reversed(list(self.running)):
                if victim is job or needed <= self.kv.pool.available:
                    break
                if victim.sequences[0].last_step != self._number:
                    self.preempt(victim)
        return needed <= self.kv.pool.available

    def _add_prefills(self, step: Step, flights: list[Flight], admissions: int) -> None:
        """Fill what is left of the token budget, oldest prompt first."""
        budget = self.pipeline.step_tokens
        if self.pipeline.stages == 1 and not self._decoding_sequences:
            budget = lone_budget(budget)
        left = max(budget - len(step.rows), min(budget, BLOCK_TOKENS))  # decodes never starve it
        while left > 0:
            if not self._prefills:
                if not (admissions and self._admit()):
                    return
                admissions -= 1
            job = next(iter(self._prefills))
            (sequence,) = job.sequences
            start, ids = sequence.scheduled, sequence.tokens.ids
            end = max(start + min(left, self._chunk(job, budget)), job.state.request.span.length)
            end = min(end, len(ids))
            samples = max(0, end - max(start, job.first_sampled))
            row = self._add_row(step, job, sequence, ids[start:end], samples)
            flights.append((job, sequence, [row]))
            if end < len(ids):
                return
            self._finish_prefill(job)
            left -= end - start

    def _chunk(self, job: Job, budget: int) -> int:
        """With nothing else to do, cut a prompt so that it gets through the stages soonest.

        In n chunks, that takes (n + stages - 1) * (overhead + length / n) tokens' time.
        """
        pipeline, length = self.pipeline, self._prefills[job]
        if pipeline.stages == 1 or self._waiting:
            return budget
        chunks = math.sqrt((pipeline.stages - 1) * length / pipeline.overhead_tokens)
        return math.ceil(length / max(1, round(chunks)))

    def _admit(self) -> bool:
        job = next(iter(self._waiting), None)
        if job is None or self.running_sequences + job.width > self._max_running:
            return False
        cacheable = self._prefix_cache and not job.state.request.span.length
        if len(job.known.ids) > self._longest(job):
            job.long = True
        sequence = self.kv.admit(job.known, cacheable, job.first_sampled, job.long)
        if sequence is None:
            return False
        if job.state.cached_tokens is None:
            job.state.cached_tokens = sequence.confirmed
        job.start(sequence)
        del self._waiting[job]
        self.running[job] = None
        self._prefills[job] = len(job.known.ids) - sequence.confirmed
        self.running_sequences += job.width
        self._prefilling_sequences += job.width
        return True

    def _finish_prefill(self, job: Job) -> None:
        if job in self._prefills:
            del self._prefills[job]
            self._prefilling_sequences -= job.width

    def _add_row(
        self, step: Step, job: Job, sequence: Sequence, tokens: array[int], samples: int
    ) -> Row:
        start = sequence.scheduled
        sequence.scheduled = end = start + len(tokens)
        sequence.last_step = step.number
        if samples and not sequence.started:
            sequence.started = True
            step.starts.append(job.sequence_start(sequence))
        blocks = sequence.blocks[: blocks_for(end)]
        span, anchor = job.state.request.span
        row = Row(
            sequence.id, start, tokens, blocks, samples, span, anchor, sequence.slot, sequence.long
        )
        step.rows.append(row)
        return row
