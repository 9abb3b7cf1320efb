"""Decides which rows go into each step of one epoch."""

from __future__ import annotations

import math
from array import array
from collections import OrderedDict
from dataclasses import dataclass

from ftcluster.spec import BLOCK_TOKENS, blocks_for
from ftcluster.steps import Row, Step
from ftcoord.engine.jobs import Job
from ftcoord.engine.sequences import Sequence, Sequences

# A step costs little more than one pass over the weights while it has no more rows than this.
_FREE_ROWS = 16


@dataclass(frozen=True)
class Pipeline:
    """What the engine needs to know of a plan."""

    epoch: int
    stages: int
    blocks: int
    max_context: int
    step_tokens: int
    overhead_tokens: float


def largest_step(step_tokens: int, max_running: int, longest_span: int) -> int:
    """The most tokens that a step can hold, since decodes and spans may overrun the budget."""
    return max(step_tokens, max_running + BLOCK_TOKENS) + _FREE_ROWS + longest_span


# One job's part in a step that is on its way, with the job's first sequence. That is no longer
# among job.sequences if the job has been retired since. A plain tuple, as a step makes hundreds.
Flight = tuple[Job, Sequence, list[Row]]


class Scheduler:
    """A running job is in `_prompts` while it has a run of tokens to send, then waits for its
    pick, then is in `_ready` with one token to send, and so on."""

    def __init__(
        self,
        pipeline: Pipeline,
        waiting: OrderedDict[Job, None],
        max_running: int,
        prefix_cache: bool,
    ) -> None:
        self.pipeline = pipeline
        self.books = Sequences(pipeline.blocks)
        self.running: dict[Job, None] = {}  # oldest first
        self.seats_taken = 0
        self.in_flight: dict[int, list[Flight]] = {}
        self._waiting = waiting
        self._max_running, self._prefix_cache = max_running, prefix_cache
        self._prompts: dict[Job, int] = {}  # with the tokens that each had to compute
        self._ready: dict[Job, None] = {}
        self._prompt_seats = 0
        self._number = 1

    def schedule(self, admissions: int) -> Step | None:
        """The next step, if there is work and room for it. It admits at most `admissions` jobs."""
        # One more step of prompts is queued, to cover the gaps between steps. A lone stage does
        # without it while streams decode, as they would get into only every other step.
        stages, prompts = self.pipeline.stages, self._prompts or (admissions and self._waiting)
        extra = bool(prompts) and (stages > 1 or self.seats_taken == self._prompt_seats)
        if len(self.in_flight) >= stages + extra:
            return None
        step = Step(self.pipeline.epoch, self._number, [])
        flights: list[Flight] = []
        starved = self._add_decodes(step, flights)
        self._add_prompts(step, flights, 0 if starved else admissions)
        if not flights:
            return None
        self.in_flight[step.number] = flights
        self._number += 1
        return step

    def resume(self, job: Job) -> None:
        """Note that a job has its pick, and so a new token to send."""
        self._ready[job] = None

    def retire(self, job: Job) -> None:
        if job in self.running:
            del self.running[job]
            self.seats_taken -= job.width
            self._ready.pop(job, None)
            self._finish_prompt(job)
            for sequence in job.sequences:
                self.books.retire(sequence)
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
        decoding = self.seats_taken - self._prompt_seats
        share = -(-decoding // self.pipeline.stages)
        room = _FREE_ROWS // share - 1 if share and not self._prompts else 0
        starved = False
        for job in list(self._ready):
            if len(step.rows) >= share:
                break
            group = job.sequences
            if not group:  # preempted a moment ago
                continue
            needed = self.books.blocks_to_advance(group)
            if needed and not self._make_room(job, needed):
                starved = True
                continue
            del self._ready[job]
            rows = []
            for sequence in group:
                if needed:
                    self.books.advance(sequence, step.copies)
                tokens = sequence.tokens.ids[-1:]
                if room > 0 and job.guesser:
                    tokens += job.guesser.guess(sequence.tokens.ids, self._guess_room(job, room))
                    self.books.grow(sequence, sequence.scheduled + len(tokens))
                rows.append(self._add_row(step, job, sequence, tokens, len(tokens)))
            flights.append((job, group[0], rows))
        return starved

    def _guess_room(self, job: Job, room: int) -> int:
        """Guesses stay within the request's length, and take only blocks that are spare."""
        (sequence,), ticket = job.sequences, job.ticket
        spare = max(0, self.books.pool.available - self.seats_taken)
        held = (len(sequence.blocks) + spare) * BLOCK_TOKENS
        last = min(held, len(ticket.request.prompt) + ticket.limit - 1)
        return min(room, last - len(sequence.tokens.ids))

    def _make_room(self, job: Job, needed: int) -> bool:
        """Preempt younger jobs, never older ones, so that the oldest always gets to its end."""
        if needed > self.books.pool.available:
            for victim in reversed(list(self.running)):
                if victim is job or needed <= self.books.pool.available:
                    break
                if victim.sequences[0].last_step != self._number:
                    self.preempt(victim)
        return needed <= self.books.pool.available

    def _add_prompts(self, step: Step, flights: list[Flight], admissions: int) -> None:
        """Fill what is left of the token budget, oldest prompt first."""
        budget = self.pipeline.step_tokens
        left = max(budget - len(step.rows), min(budget, BLOCK_TOKENS))  # decodes never starve it
        while left > 0:
            if not self._prompts:
                if not (admissions and self._admit()):
                    return
                admissions -= 1
            job = next(iter(self._prompts))
            (sequence,) = job.sequences
            start, ids = sequence.scheduled, sequence.tokens.ids
            end = max(start + min(left, self._chunk(job)), job.ticket.span)
            end = min(end, len(ids))
            samples = max(0, end - max(start, job.first_picked))
            row = self._add_row(step, job, sequence, ids[start:end], samples)
            flights.append((job, sequence, [row]))
            if end < len(ids):
                return
            self._finish_prompt(job)
            left -= end - start

    def _chunk(self, job: Job) -> int:
        """With nothing else to do, cut a prompt so that it gets through the stages soonest.

        In n chunks, that takes (n + stages - 1) * (overhead + length / n) tokens' time.
        """
        pipeline, length = self.pipeline, self._prompts[job]
        if pipeline.stages == 1 or self._waiting:
            return pipeline.step_tokens
        chunks = math.sqrt((pipeline.stages - 1) * length / pipeline.overhead_tokens)
        return math.ceil(length / max(1, round(chunks)))

    def _admit(self) -> bool:
        job = next(iter(self._waiting), None)
        if job is None or self.seats_taken + job.width > self._max_running:
            return False
        cacheable = self._prefix_cache and not job.ticket.span
        sequence = self.books.admit(job.known, cacheable, job.first_picked)
        if sequence is None:
            return False
        if job.ticket.cached_tokens is None:
            job.ticket.cached_tokens = sequence.confirmed
        job.start(sequence)
        del self._waiting[job]
        self.running[job] = None
        self._prompts[job] = len(job.known.ids) - sequence.confirmed
        self.seats_taken += job.width
        self._prompt_seats += job.width
        return True

    def _finish_prompt(self, job: Job) -> None:
        if job in self._prompts:
            del self._prompts[job]
            self._prompt_seats -= job.width

    def _add_row(
        self, step: Step, job: Job, sequence: Sequence, tokens: array[int], samples: int
    ) -> Row:
        start, ticket = sequence.scheduled, job.ticket
        sequence.scheduled = end = start + len(tokens)
        sequence.last_step = step.number
        if samples and not sequence.opened:
            sequence.opened = True
            step.openings.append(job.opening(sequence))
        blocks = sequence.blocks[: blocks_for(end)]
        row = Row(sequence.id, start, tokens, blocks, samples, ticket.span, ticket.anchor)
        step.rows.append(row)
        return row
