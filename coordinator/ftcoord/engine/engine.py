"""Requests, from arrival to their last token, across any number of pipelines."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from ftcluster.steps import Step, StepResult, Stop
from ftcoord.engine.beams import BeamJob
from ftcoord.engine.jobs import Job, Listener, RequestState, SampleJob
from ftcoord.engine.request import Request
from ftcoord.engine.scheduler import Flight, Pipeline, Scheduler
from ftcoord.errors import Internal, InvalidArgument, RequestError, ResourceExhausted

# One failure is the worker's fault. A job that meets two in a row is a suspect, and replays
# alone until it gets further. It is guilty after this many failures with nobody else to blame.
_SUSPECT_AFTER, _GUILTY_AFTER = 2, 3


@dataclass(frozen=True)
class Policy:
    max_running: int
    max_queued: int
    prefix_cache: bool
    speculation: bool


class Engine:
    def __init__(self, policy: Policy, max_context: int) -> None:
        self._policy = policy
        self.max_context = max_context  # of the last pipeline, until the next one starts
        self._slots = 0  # likewise
        self.scheduler: Scheduler | None = None  # None while no pipeline stands
        self.admitting = True
        self.requests: dict[RequestState, None] = {}
        self._waiting: OrderedDict[Job, None] = OrderedDict()
        self._suspects: list[Job] = []  # the oldest last

    @property
    def queued(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return self.scheduler.running_sequences if self.scheduler else 0

    @property
    def longest_request(self) -> int:
        """The context below which a request that has been accepted would fail."""
        return max(map(_context_needed, self.requests), default=0)

    def submit(self, request: Request, listener: Listener) -> RequestState:
        policy = self._policy
        must_queue = self._waiting or self.running + request.beam_width > policy.max_running
        if must_queue and len(self._waiting) >= policy.max_queued:
            raise ResourceExhausted(
                f"the queue is full (max_queued is {policy.max_queued}); try again later"
            )
        state = RequestState(request, listener, limit=0)
        if error := self._fit(state):
            raise InvalidArgument(error)
        self.requests[state] = None
        first = BeamJob(state) if request.beam_width > 1 else self._sample_job(state, 0)
        state.jobs.append(first)
        self._waiting[first] = None
        return state

    def cancel(self, state: RequestState) -> None:
        """Forget a request. It may have ended or been cancelled already."""
        for job in list(state.jobs):
            self._remove(job)

    def fail(self, state: RequestState, error: RequestError) -> None:
        self.cancel(state)
        state.listener(error)

    def start(self, pipeline: Pipeline) -> None:
        """Begin an epoch, with an empty KV cache."""
        policy = self._policy
        self.scheduler = Scheduler(pipeline, self._waiting, policy.max_running, policy.prefix_cache)
        self.max_context, self._slots = pipeline.max_context, pipeline.slots
        for state in list(self.requests):
            if error := self._fit(state):
                self.fail(state, ResourceExhausted(f"the cluster has shrunk: {error}"))

    def halt(self, *, crashed: bool) -> None:
        """End the epoch. Whatever was running will be admitted again in the next."""
        scheduler, self.scheduler = self.scheduler, None
        if scheduler is None:
            return
        flying = {job for flights in scheduler.in_flight.values() for job, _, _ in flights}
        for job in reversed(list(scheduler.running)):
            scheduler.preempt(job)
        for job in [job for job in self._waiting if crashed and job in flying]:
            job.crashes += 1
            if len(flying) == 1:
                job.crashes_alone += 1
            if job.crashes_alone == _GUILTY_AFTER:
                message = f"this request crashed a stage {_GUILTY_AFTER} times, running alone"
                self.fail(job.state, Internal(message))
        self._suspects = list(filter(self._is_suspect, reversed(self._waiting)))

    def poll(self) -> Iterator[Stop | Step]:
        """What to send now: each Stop goes to every stage, and each Step to the first."""
        if (scheduler := self.scheduler) is None:
            return
        kv = scheduler.kv
        while True:
            step = scheduler.schedule(self._admissions(scheduler))
            if kv.stops:
                yield Stop(scheduler.pipeline.epoch, kv.stops)
                kv.stops = {}
            if step:
                yield step
            elif job := scheduler.outgrown():
                message = "the beams outgrew the KV cache: lower beam_width or max_new_tokens"
                self.fail(job.state, ResourceExhausted(message))
            else:
                return

    def on_result(self, result: StepResult) -> None:
        scheduler = self.scheduler
        if scheduler is None or result.epoch != scheduler.pipeline.epoch:
            return
        for flight in scheduler.in_flight.pop(result.number):
            self._land(scheduler, flight, result)

    def _land(self, scheduler: Scheduler, flight: Flight, result: StepResult) -> None:
        job, sequence, rows = flight
        if sequence not in job.sequences:
            return
        state = job.state
        if result.errors:
            for row in rows:
                if cause := result.errors.get(row.sequence):
                    self.fail(state, Internal(cause))
                    return
        sampled = [result.sampled[row.sequence] if row.samples else [] for row in rows]
        if state.unscored:
            scored = len(state.request.prompt) - 1 - len(state.prompt_logprobs)
            state.prompt_logprobs += sampled[0][:scored]
            del sampled[0][:scored]
        if rows[0].end < len(sequence.tokens.ids):
            scheduler.kv.confirm(sequence, rows[0].end)
            return

        if not state.started and job.width == 1:
            # The other outputs start now, when the prefix cache holds their prompt.
            for index in reversed(range(1, state.request.n)):
                state.jobs.append(sibling := self._sample_job(state, index))
                scheduler.preempt(sibling)
        job.accept(rows, sampled, scheduler.kv)
        if job.finished:
            self._remove(job)
        else:
            scheduler.resume(job)

    def _admissions(self, scheduler: Scheduler) -> int:
        """How many jobs may be admitted. A suspect clears the pipeline and then has it alone."""
        oldest = next(iter(scheduler.running), None)
        if not self.admitting or (oldest and oldest.crashes >= _SUSPECT_AFTER):
            return 0
        while self._suspects and not self._is_suspect(self._suspects[-1]):
            self._suspects.pop()
        if not self._suspects:
            return self._policy.max_running
        for job in reversed(list(scheduler.running)):
            scheduler.preempt(job)
        self._waiting.move_to_end(self._suspects[-1], last=False)
        return 0 if scheduler.in_flight else 1

    def _is_suspect(self, job: Job) -> bool:
        return job.crashes >= _SUSPECT_AFTER and job in self._waiting

    def _fit(self, state: RequestState) -> str | None:
        """Set a request's limit from the context, or say why it does not fit."""
        prompt, wanted = len(state.request.prompt), state.request.max_new_tokens
        state.limit = self.max_context - prompt if wanted is None else wanted
        if (width := state.request.beam_width) > self._slots > 0:
            return f"beam_width ({width}) exceeds the {self._slots} states that the workers hold"
        if _context_needed(state) <= self.max_context:
            return None
        asked = "its output" if wanted is None else f"max_new_tokens ({wanted})"
        return f"prompt ({prompt} tokens) plus {asked} exceeds max_context ({self.max_context})"

    def _sample_job(self, state: RequestState, index: int) -> Job:
        return SampleJob(state, index, self._policy.speculation)

    def _remove(self, job: Job) -> None:
        if self.scheduler:
            self.scheduler.retire(job)
        self._waiting.pop(job, None)
        job.state.jobs.remove(job)
        if not job.state.jobs:
            del self.requests[job.state]


def _context_needed(state: RequestState) -> int:
    prompt, wanted = len(state.request.prompt), state.request.max_new_tokens
    if wanted is not None:
        return prompt + wanted
    return 1 + max((len(job.known.ids) for job in state.jobs), default=prompt)
