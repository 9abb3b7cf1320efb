"""Requests, from arrival to their last token, across any number of pipelines."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from ftcluster.steps import NOT_FINITE, Step, StepResult, Stop
from ftcoord.engine import routing
from ftcoord.engine.beams import BeamJob
from ftcoord.engine.blocks import BlockPool
from ftcoord.engine.job_queue import JobQueue
from ftcoord.engine.jobs import Call, Job, Listener, RequestState, SampleJob
from ftcoord.engine.pipeline import Pipeline
from ftcoord.engine.request import Request
from ftcoord.engine.scheduler import Flight, Scheduler, Source
from ftcoord.engine.suspects import GUILTY_AFTER, Suspects
from ftcoord.errors import Internal, InvalidArgument, RequestError, ResourceExhausted


@dataclass(frozen=True)
class Policy:
    max_running: int  # sequences in each replica
    max_queued: int  # calls
    prefix_cache: bool
    speculation: bool


class Engine:
    def __init__(self, policy: Policy, max_context: int) -> None:
        self._policy = policy
        self.max_context = max_context  # for new requests. It stands while no pipeline does.
        self._slots = 0  # likewise
        self._planned: Sequence[int] = ()  # the contexts of the pipelines to come
        self.schedulers: dict[int, Scheduler] = {}  # by epoch: one for each replica that serves
        self.paused: Collection[int] = ()  # the epochs that begin no step, since they are to end
        self.requests: dict[RequestState, None] = {}
        self._queue = JobQueue()
        self._suspects = Suspects(self._queue)
        self._holding = False
        self._held: dict[Job, None] = {}
        self._recomputed = 0  # in the epochs that have ended

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._suspects) + len(self._held)

    @property
    def running(self) -> int:
        return sum(scheduler.running_sequences for scheduler in self.schedulers.values())

    @property
    def tokens_recomputed(self) -> int:
        return self._recomputed + sum(each.kv.recomputed for each in self.schedulers.values())

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished, apart from those that are held."""
        return len(self.requests) > len(self._held)

    @property
    def has_suspects(self) -> bool:
        return self._suspects.on_trial(self.schedulers.values())

    def would_fit(self, context: int, slots: int) -> bool:
        """Whether a pipeline of this size could finish every request that has been accepted."""
        return all(
            _context_needed(state) <= context and _has_slots(slots, state.request.beam_width)
            for state in self.requests
        )

    def submit(
        self, request: Request, listener: Listener, call: Call | None = None
    ) -> RequestState:
        state = RequestState(request, listener, call or Call())
        if not state.call.requests and self._is_full(request.beam_width):
            raise ResourceExhausted(
                f"the queue is full (max_queued is {self._policy.max_queued}); try again later"
            )
        if error := self._fit(state, self.max_context):
            raise InvalidArgument(error)
        self.requests[state] = None
        state.call.requests += 1
        first = BeamJob(state) if request.beam_width > 1 else SampleJob(state, request.indexes[0])
        state.jobs.append(first)
        if self._holding:
            self._held[first] = None
        else:
            self._queue.add(first)
        return state

    def cancel(self, state: RequestState) -> None:
        """Forget a request. It may have ended or been cancelled already."""
        for job in list(state.jobs):
            self._remove(job)

    def fail(self, state: RequestState, error: RequestError) -> None:
        self.cancel(state)
        state.listener(error)

    def hold(self, holding: bool) -> None:
        """While the last pipeline finishes what was accepted, new requests wait for the next."""
        self._holding = holding
        if not holding:
            for job in self._held:
                self._queue.add(job)
            self._held.clear()

    def park(self, jobs: set[Job]) -> None:
        """Keep these jobs, and no others, waiting for the pipeline that will have their blocks."""
        self._queue.parked = jobs

    def expect(self, contexts: Sequence[int]) -> None:
        """Take note of the contexts of the pipelines to come."""
        if contexts != self._planned:
            self._planned = contexts
            self._refit()

    def stranded(self) -> list[RequestState]:
        """The requests that no standing pipeline can run."""
        largest = max(self._contexts, default=0)
        if largest and largest >= max(self._planned, default=0):
            return []
        return [state for state in self.requests if state.longest > largest]

    def start(self, pipeline: Pipeline, pool: BlockPool) -> None:
        """Begin an epoch, whose stages have the blocks that are cached in `pool`."""
        policy = self._policy
        self.schedulers[pipeline.epoch] = Scheduler(
            pipeline, pool, self._queue, policy.max_running, policy.prefix_cache, policy.speculation
        )
        self._refit()

    def halt(self, epoch: int) -> list[Job]:
        """End an epoch, and return the jobs in flight. All that ran will be admitted again."""
        scheduler = self.schedulers.pop(epoch)
        in_flight = {job: None for flights in scheduler.in_flight.values() for job, _, _ in flights}
        running = list(scheduler.running)
        self._recomputed += scheduler.kv.recomputed
        scheduler.kv.ending = True
        for job in reversed(running):
            scheduler.preempt(job)
        self._suspects.set_aside(running, self.schedulers.values())
        self._refit()
        return list(in_flight)

    def blame(self, in_flight: Collection[Job], victim: str) -> tuple[str, ...]:
        """A worker crashed under these jobs. If that convicts one, return all of its victims."""
        unfinished = [job for job in in_flight if job in job.state.jobs]
        for job in unfinished:
            job.state.victims = (*job.state.victims[-GUILTY_AFTER - 1 :], victim)
        replicas = self.schedulers.values()
        if guilty := self._suspects.accuse(unfinished, replicas, alone=len(in_flight) == 1):
            message = f"this request crashed a stage {GUILTY_AFTER} times, running alone"
            self.fail(guilty.state, Internal(message))
            return guilty.state.victims
        return ()

    def poll(self) -> Iterator[Stop | Step]:
        """What to send now: each Stop goes to every stage, and each Step to the first."""
        moved = True
        while moved:
            moved = False
            for scheduler, source in self._sources():
                is_paused, kv = scheduler.pipeline.epoch in self.paused, scheduler.kv
                step = None if is_paused else scheduler.schedule(source)
                if kv.stops:
                    yield Stop(scheduler.pipeline.epoch, kv.stops)
                    kv.stops = {}
                if step:
                    yield step
                    moved = True
                elif not is_paused and (job := scheduler.outgrown()):
                    message = "the beams outgrew the KV cache: lower beam_width or max_new_tokens"
                    self.fail(job.state, ResourceExhausted(message))
                    moved = True

    def on_result(self, result: StepResult) -> None:
        if scheduler := self.schedulers.get(result.epoch):
            for flight in scheduler.in_flight.pop(result.number):
                self._apply_result(scheduler, flight, result)

    def _sources(self) -> list[tuple[Scheduler, Source | None]]:
        """Each replica, and where its new jobs come from."""
        replicas, queue = self.schedulers.values(), self._queue
        sources = self._suspects.isolate(replicas)
        if not queue:
            return [(replica, sources.get(replica)) for replica in replicas]
        sources |= {each: None for each in replicas if each.pipeline.epoch in self.paused}
        admitting = [replica for replica in replicas if replica not in sources]
        routing.share_out(queue, admitting)
        for replica in admitting:
            source = partial(routing.next_job, queue, admitting, replica)
            sources[replica] = source if queue else None
        return list(sources.items())

    def _apply_result(self, scheduler: Scheduler, flight: Flight, result: StepResult) -> None:
        job, sequence, rows = flight
        if sequence not in job.sequences:
            return
        state = job.state
        if result.errors:
            for row in rows:
                if cause := result.errors.get(row.sequence):
                    kind = Internal if cause == NOT_FINITE else InvalidArgument
                    self.fail(state, kind(cause))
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
            for index in reversed(state.request.indexes[1:]):
                state.jobs.append(sibling := SampleJob(state, index))
                self._queue.put_back(sibling)
        job.accept(rows, sampled, scheduler.kv)
        if job.finished:
            self._remove(job)
        else:
            scheduler.resume(job, result.drafts.get(sequence.id))

    def _is_full(self, width: int) -> bool:
        waiting = self._queue.calls + len(self._held)
        replicas = self.schedulers.values()
        no_room = bool(replicas) and not any(replica.has_room(width) for replica in replicas)
        must_wait = waiting > 0 or no_room
        return must_wait and waiting >= self._policy.max_queued

    @property
    def _contexts(self) -> list[int]:
        return [scheduler.pipeline.max_context for scheduler in self.schedulers.values()]

    def _refit(self) -> None:
        """New requests must fit every replica, standing or planned. Accepted ones must fit one."""
        standing = self._contexts
        every = [*standing, *self._planned]
        self.max_context = min(every, default=self.max_context)
        if not standing:
            return
        self._slots = max(scheduler.pipeline.slots for scheduler in self.schedulers.values())
        for state in list(self.requests):
            context = min(standing)
            if _context_needed(state) > context:
                context = min(state.longest, max(every))
            if error := self._fit(state, context):
                self.fail(state, ResourceExhausted(f"the cluster has shrunk: {error}"))

    def _fit(self, state: RequestState, context: int) -> str | None:
        """Set a request's limit from the context, or say why it does not fit."""
        prompt, wanted = len(state.request.prompt), state.request.max_new_tokens
        state.limit = context - prompt if wanted is None else wanted
        width = state.request.beam_width
        if not _has_slots(self._slots, width):
            return f"beam_width ({width}) exceeds the {self._slots} states that the workers hold"
        if _context_needed(state) <= context:
            return None
        asked = "its output" if wanted is None else f"max_new_tokens ({wanted})"
        return f"prompt ({prompt} tokens) plus {asked} exceeds max_context ({context})"

    def _remove(self, job: Job) -> None:
        for scheduler in self.schedulers.values():
            scheduler.retire(job)
        self._queue.discard(job)
        self._suspects.discard(job)
        self._held.pop(job, None)
        state = job.state
        state.jobs.remove(job)
        if not state.jobs:
            del self.requests[state]
            state.call.requests -= 1


def _has_slots(slots: int, beam_width: int) -> bool:
    """Each beam takes a recurrent state. A model that has none has 0 slots, and needs none."""
    return slots == 0 or beam_width <= slots


def _context_needed(state: RequestState) -> int:
    prompt, wanted = len(state.request.prompt), state.request.max_new_tokens
    if wanted is not None:
        return prompt + wanted
    lengths = [len(job.known.ids) for job in state.jobs]
    if state.request.resumed and not state.started:  # not every output has its job yet
        lengths += [prompt + len(each.tokens) for each in state.request.resumed.values()]
    return 1 + max(lengths, default=prompt)
