"""The unit of scheduling: sequences of one request that step, yield and replay together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from ftcluster.steps import Row, SampledToken, SequenceStart
from ftcoord.engine.kv_manager import KvManager, Sequence, Tokens
from ftcoord.engine.output import Output
from ftcoord.engine.request import Finish, Request, Update
from ftcoord.errors import RequestError

Listener = Callable[[Update | RequestError], None]


@dataclass(eq=False)
class Call:
    """The requests that a client sent as one. Calls take turns, however many outputs each has."""

    requests: int = 0  # that are unfinished
    running: int = 0  # jobs
    waiting: OrderedDict[Job, None] = field(default_factory=OrderedDict)


@dataclass(eq=False)
class RequestState:
    """A request inside the engine."""

    request: Request
    listener: Listener
    call: Call
    limit: int = 0  # new tokens
    jobs: list[Job] = field(default_factory=list)  # those that are unfinished
    started: bool = False  # its first update has gone out
    cached_tokens: int | None = None  # set by its first admission
    prompt_logprobs: list[SampledToken] = field(default_factory=list)
    stalled_s: float = 0.0  # the time with no pipeline, since its last update
    victims: tuple[str, ...] = ()  # the workers that crashed while it was in flight

    @property
    def unscored(self) -> bool:
        request = self.request
        return request.prompt_logprobs and len(self.prompt_logprobs) < len(request.prompt) - 1

    @property
    def longest(self) -> int:
        """The context that a pipeline must have to run it."""
        return len(self.request.prompt) + self.limit

    def deliver(self, update: Update) -> None:
        self.stalled_s = 0.0
        if not self.started:
            self.started = True
            # A resumed output may have found its own tokens too.
            update.cached_tokens = min(self.cached_tokens or 0, len(self.request.prompt))
            update.prompt_logprobs = self.prompt_logprobs
        self.listener(update)


class Job(ABC):
    def __init__(self, state: RequestState, index: int = 0) -> None:
        self.state, self.index = state, index
        self.width = state.request.beam_width
        self.sequences: list[Sequence] = []  # empty unless it is running
        # Steps on their way that sample its next tokens. A second is one that was sent ahead.
        self.awaited = 0
        self.drafts = array("i")  # proposed to follow its known tokens
        # Of its latest row: the draft tokens that it may hold, and that it may propose.
        self.drafts_held = self.drafts_allowed = 0
        self.finished = False
        self.long = False  # it has outgrown Pipeline.long_after
        # Crashes that happened while it was in flight, since it last got further.
        self.crashes = self.crashes_alone = 0
        self.known = Tokens(array("i", state.request.prompt))  # what an admission starts from

    @property
    def first_sampled(self) -> int:
        """The first position that must be sampled. No cache hit may reach past it."""
        state = self.state
        return len(state.prompt_logprobs) if state.unscored else len(self.known.ids) - 1

    def sequence_start(self, sequence: Sequence) -> SequenceStart:
        request = self.state.request
        # Enough that `width` continuations are left even if a beam offers every way to end.
        endings = max(1, len(request.end_ids) + len(request.stop_ids) + len(request.stop))
        return SequenceStart(
            sequence=sequence.id,
            history=sequence.tokens.ids[:],
            prompt_length=len(request.prompt),
            sampling=request.sampling,
            output_index=self.index,
            end_ids=tuple(request.end_ids),
            min_new_tokens=request.min_new_tokens,
            top=request.top_logprobs,
            branches=self.width + endings if self.width > 1 else 0,
            grammar=request.grammar,
            longest=self.state.longest,
        )

    def start(self, sequence: Sequence) -> None:
        self.sequences = [sequence]

    @abstractmethod
    def accept(self, rows: list[Row], sampled: list[list[SampledToken]], kv: KvManager) -> None:
        """Take the tokens that follow each sequence's last known one."""


class SampleJob(Job):
    """One output."""

    def __init__(self, state: RequestState, index: int) -> None:
        super().__init__(state, index)
        if state.request.resumed:
            tokens, self._output = state.request.resumed[index]
            self.known.ids.extend(tokens)
        else:
            self._output = Output(state.request)

    def accept(self, rows: list[Row], sampled: list[list[SampledToken]], kv: KvManager) -> None:
        ids, update = self.known.ids, Update(self.index)
        if self.state.limit == 0:  # the request only scores its prompt
            update.finish = Finish.LENGTH
        for sample in sampled[0]:
            if update.finish:
                break
            ids.append(sample.token)
            self._output.add(sample, self.state.limit, update)
        kv.confirm(self.sequences[0], len(ids) - 1)
        self.crashes = self.crashes_alone = 0
        self.finished = update.finish is not None
        self.state.deliver(update)
