"""Decides which rows go into each step of one epoch."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from typing import NamedTuple

from ftcluster.drafts import FREE_ROWS
from ftcluster.spec import BLOCK_TOKENS, blocks_for
from ftcluster.steps import Row, Step
from ftcoord.engine.blocks import BlockPool
from ftcoord.engine.job_queue import JobQueue
from ftcoord.engine.jobs import Job
from ftcoord.engine.kv_manager import KvManager, Sequence
from ftcoord.engine.pipeline import Pipeline, lone_budget

# A prompt with this many steps to go shares them with prompts this many times shorter.
_OVERTAKEN_AT = 4
_NO_TOKENS, _UNKNOWN_TOKEN = array("i"), array("i", [0])


class Admission(NamedTuple):
    job: Job
    hits: array[int]  # the cached blocks that it starts from
    tokens: int  # that are left to compute


# Gives the next job to admit, if it has at most so many tokens to compute.
Source = Callable[[float], Admission | None]

# One job's part in a step that is on its way, with the job's first sequence. That is no longer
# among job.sequences if the job has been retired since. A plain tuple, as a step makes hundreds.
Flight = tuple[Job, Sequence, list[Row]]


class Scheduler:
    """A running job is in `_prefills` while it has a run of tokens to send, then waits for its
    sampled token, then is in `_ready` with one token to send, and so on.

    A lone stage samples its own input. There a job is ready again as soon as its row is sent, so
    that the stage has the next step at hand, and never waits for the coordinator.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        pool: BlockPool,
        queue: JobQueue,
        max_running: int,
        prefix_cache: bool,
        speculation: bool,
    ) -> None:
        self.pipeline = pipeline
        self.kv = KvManager(pool, pipeline.slots)
        self.running: dict[Job, None] = {}  # oldest first
        self.running_sequences = 0
        self.in_flight: dict[int, list[Flight]] = {}
        self.admitted = 0
        self._queue = queue
        self._max_running = min(max_running, pipeline.slots or max_running)
        self._prefix_cache, self._speculation = prefix_cache, speculation
        self._prefills: dict[Job, int] = {}  # with the tokens that each had to compute
        self._ready: dict[Job, None] = {}
        self._prefilling_sequences = 0
        self._number = 1

    @property
    def _decoding_sequences(self) -> int:
        return self.running_sequences - self._prefilling_sequences

    @property
    def load(self) -> float:
        """Its sequences, and the steps that its prompts still take."""
        backlog = sum(map(_unsent, self._prefills))
        return self.running_sequences + backlog / self.pipeline.step_tokens

    @property
    def steps_done(self) -> int:
        """The latest step whose result has arrived."""
        return min(self.in_flight, default=self._number) - 1

    def has_room(self, width: int) -> bool:
        return self.running_sequences + width <= self._max_running

    def offer(self, job: Job) -> Admission | None:
        """How a waiting job would start here now, if it can."""
        if not self.has_room(job.width) or job.state.longest > self.pipeline.max_context:
            return None
        length = len(job.known.ids)
        if length > self._longest(job):
            job.long = True
        reusable = range(job.state.request.span.length, job.first_sampled + 1)
        if (hits := self.kv.lookup(job.known, reusable, self._is_cacheable(job), job.long)) is None:
            return None
        return Admission(job, hits, length - len(hits) * BLOCK_TOKENS)

    def schedule(self, source: Source | None) -> Step | None:
        """The next step, if there is work and room for it. New jobs come from `source`."""
        if not (self._ready or self._prefills or source):
            return None
        if len(self.in_flight) >= self._depth(has_prefill=bool(self._prefills or source)):
            return None
        step = Step(self.pipeline.epoch, self._number, [])
        flights: list[Flight] = []
        starved = self._add_decodes(step, flights)
        self._add_prefills(step, flights, None if starved else source)
        if not flights:
            return None
        self.in_flight[step.number] = flights
        self._number += 1
        return step

    def resume(self, job: Job, drafts: array[int] | None) -> None:
        """Note that a job has a newly sampled token to send. Past its keys, it starts again."""
        sequence = job.sequences[0]
        length = len(sequence.tokens.ids)
        if length > self._longest(job):
            job.long = True
            self.preempt(job)
            return
        job.awaited -= 1
        job.drafts = drafts or _NO_TOKENS
        if job.awaited:  # the row that was sent ahead is now known
            sequence.scheduled = length + min(len(job.drafts), job.drafts_held)
        else:
            sequence.scheduled = length - 1
        self._ready[job] = None

    def retire(self, job: Job) -> None:
        if job in self.running:
            del self.running[job]
            self._queue.stopped(job)
            self.running_sequences -= job.width
            self._ready.pop(job, None)
            self._finish_prefill(job)
            for sequence in job.sequences:
                self.kv.retire(sequence)
            job.sequences, job.awaited = [], 0

    def preempt(self, job: Job) -> None:
        self.retire(job)
        self._queue.put_back(job)

    def outgrown(self) -> Job | None:
        """The job that has the whole cache and still cannot go on. Only beams get that far."""
        return next(iter(self._ready), None) if not self.in_flight else None

    def _depth(self, has_prefill: bool) -> int:
        """The steps to keep in flight. One more than the stages covers the gaps between steps."""
        if (stages := self.pipeline.stages) > 1:
            return stages + 1 if has_prefill else stages
        # The coordinator chooses a beam's token, so beams would get into only every other step.
        has_beams = self.running_sequences > len(self.running)
        return 1 if has_beams and self._decoding_sequences else 2

    def _add_decodes(self, step: Step, flights: list[Flight]) -> bool:
        """Add an even share of the ready jobs. Return whether one of them lacks blocks."""
        share = math.ceil(self._decoding_sequences / self.pipeline.stages)
        speculates = self._speculation and share and not self._prefills
        room = max(0, FREE_ROWS // share - 1) if speculates else 0
        starved = False
        for job in list(self._ready):
            if len(step.rows) >= share:
                break
            group = job.sequences
            if not group:  # preempted a moment ago
                continue
            needed = self.kv.blocks_to_advance(group)
            if job.awaited and not self._may_run_ahead(job, needed):
                continue
            if needed and not self._make_room(job, needed):
                starved = True
                continue
            del self._ready[job]
            rows = []
            for sequence in group:
                if needed:
                    self.kv.advance(sequence, step.copies)
                self.kv.unshare_state(sequence, step.state_copies)
                rows.append(self._add_decode(step, job, sequence, room if job.width == 1 else 0))
            flights.append((job, group[0], rows))
            self._await(job)
        return starved

    def _add_decode(self, step: Step, job: Job, sequence: Sequence, room: int) -> Row:
        """A row of the sequence's last token, and of up to `room` draft tokens."""
        ahead = job.awaited
        tokens = _UNKNOWN_TOKEN if ahead else sequence.tokens.ids[-1:]
        if room:
            drafts = _UNKNOWN_TOKEN * job.drafts_allowed if ahead else job.drafts
            tokens = tokens + drafts[: self._draft_room(job, room)]
            self.kv.grow(sequence, sequence.scheduled + len(tokens))
            room = max(0, min(room, self._last_position(job) - sequence.scheduled - 2))
        job.drafts_held, job.drafts_allowed = len(tokens) - 1, room
        return self._add_row(step, job, sequence, tokens, len(tokens), room, ahead)

    def _await(self, job: Job) -> None:
        """Note that a step will sample the job's next token."""
        job.awaited += 1
        if job.awaited == 1 and job.width == 1 and self.pipeline.stages == 1:
            self._ready[job] = None

    def _may_run_ahead(self, job: Job, blocks: int) -> bool:
        """A row whose token is still unknown must be within the request, and preempts nothing."""
        is_needed = job.sequences[0].scheduled < self._last_position(job)
        return is_needed and blocks <= self.kv.pool.available

    def _last_position(self, job: Job) -> int:
        """How many positions the job's sequence may ever compute."""
        return min(self._longest(job), job.state.longest - 1)

    def _longest(self, job: Job) -> int:
        """The length up to which a job's cached keys hold."""
        pipeline = self.pipeline
        return pipeline.long_after if pipeline.long_after and not job.long else pipeline.max_context

    def _draft_room(self, job: Job, room: int) -> int:
        """Draft tokens stay within the request's length, and take only blocks that are spare."""
        (sequence,) = job.sequences
        spare = max(0, self.kv.pool.available - self.running_sequences)
        held = (len(sequence.blocks) + spare) * BLOCK_TOKENS
        return min(room, min(held, self._last_position(job)) - sequence.scheduled - 1)

    def _make_room(self, job: Job, needed: int) -> bool:
        """Preempt younger jobs, never older ones, so that the oldest always gets to its end."""
        if needed > self.kv.pool.available:
            for victim in reversed(list(self.running)):
                if victim is job or needed <= self.kv.pool.available:
                    break
                if victim.sequences[0].last_step != self._number:
                    self.preempt(victim)
        return needed <= self.kv.pool.available

    def _add_prefills(self, step: Step, flights: list[Flight], source: Source | None) -> None:
        """Fill what is left of the budget, oldest prompt first. Short ones overtake a long one."""
        if not (self._prefills or source):
            return
        pipeline = self.pipeline
        budget = pipeline.step_tokens
        if pipeline.stages == 1 and not self._decoding_sequences:
            budget = lone_budget(budget)
        spent = sum(pipeline.cost(row.start, len(row.tokens)) for row in step.rows)
        left = max(budget - spent, min(budget, BLOCK_TOKENS))  # decodes never starve a prompt
        prompts = list(self._prefills)
        if prompts and (backlog := _unsent(prompts[0])) > _OVERTAKEN_AT * budget:
            short = backlog / _OVERTAKEN_AT
            left -= self._fill(step, flights, left / 2, prompts[1:], source, short)
            self._fill(step, flights, max(left, 1), prompts[:1], None, 0)
        else:
            self._fill(step, flights, left, prompts, source, math.inf)

    def _fill(
        self,
        step: Step,
        flights: list[Flight],
        budget: float,
        prompts: list[Job],
        source: Source | None,
        most_tokens: float,
    ) -> float:
        """Add chunks of these prompts and then of new ones, and return what they cost."""
        left = budget
        while left >= 1:
            if prompts:
                job = prompts.pop(0)
            elif source and (admission := source(most_tokens)):
                job = self._admit(admission)
            else:
                break
            (sequence,) = job.sequences
            start, ids = sequence.scheduled, sequence.tokens.ids
            tokens = min(self.pipeline.tokens_within(start, left), self._chunk(job))
            end = min(max(start + tokens, job.state.request.span.length), len(ids))
            samples = max(0, end - max(start, job.first_sampled))
            row = self._add_row(step, job, sequence, ids[start:end], samples)
            flights.append((job, sequence, [row]))
            left -= self.pipeline.cost(start, end - start)
            if end < len(ids):
                break
            self._finish_prefill(job)
            job.drafts_allowed = 0  # its first token waits for no draft
            self._await(job)
        return budget - left

    def _chunk(self, job: Job) -> int:
        """With nothing else to do, cut a prompt so that it gets through the stages soonest.

        In n chunks, that takes (n + stages - 1) * (overhead + length / n) tokens' time.
        """
        pipeline, length = self.pipeline, self._prefills[job]
        if pipeline.stages == 1 or self._queue:
            return length
        chunks = math.sqrt((pipeline.stages - 1) * length / pipeline.overhead_tokens)
        return math.ceil(length / max(1, round(chunks)))

    def _is_cacheable(self, job: Job) -> bool:
        return self._prefix_cache and not job.state.request.span.length

    def _admit(self, admission: Admission) -> Job:
        job, hits, tokens = admission
        sequence = self.kv.admit(job.known, hits, self._is_cacheable(job), job.long)
        if job.state.cached_tokens is None:
            job.state.cached_tokens = sequence.confirmed
        job.start(sequence)
        self._queue.started(job)
        self.running[job] = None
        self._prefills[job] = tokens
        self.admitted += 1
        self.running_sequences += job.width
        self._prefilling_sequences += job.width
        return job

    def _finish_prefill(self, job: Job) -> None:
        if job in self._prefills:
            del self._prefills[job]
            self._prefilling_sequences -= job.width

    def _add_row(
        self,
        step: Step,
        job: Job,
        sequence: Sequence,
        tokens: array[int],
        samples: int,
        drafts: int = 0,
        ahead: int = 0,
    ) -> Row:
        start = sequence.scheduled
        sequence.scheduled = end = start + len(tokens)
        sequence.last_step = step.number
        if samples and not sequence.started:
            sequence.started = True
            step.starts.append(job.sequence_start(sequence))
        blocks = sequence.blocks[: blocks_for(end)]
        span, anchor = job.state.request.span
        slot, long = sequence.slot, sequence.long
        row = Row(
            sequence.id, start, tokens, blocks, samples, span, anchor, slot, long, drafts, ahead
        )
        step.rows.append(row)
        return row


def _unsent(job: Job) -> int:
    return len(job.known.ids) - job.sequences[0].scheduled
