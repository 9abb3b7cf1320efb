"""The unit of scheduling: sequences of one request that step, yield and replay together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from ftcluster.steps import Opening, Pick, Row
from ftcoord.engine.output import Output
from ftcoord.engine.request import Finish, Request, Update
from ftcoord.engine.sequences import Sequence, Sequences, Tokens
from ftcoord.engine.speculation import Guesser
from ftcoord.errors import RequestError

Listener = Callable[[Update | RequestError], None]


@dataclass(eq=False)
class Ticket:
    """A request inside the engine."""

    request: Request
    listener: Listener
    limit: int  # new tokens
    span: int = 0  # see PrefixMarks
    anchor: int = 0
    jobs: list[Job] = field(default_factory=list)  # those that are unfinished
    started: bool = False  # its first update has gone out
    cached_tokens: int | None = None  # set by its first admission
    prompt_picks: list[Pick] = field(default_factory=list)

    @property
    def unscored(self) -> bool:
        request = self.request
        return request.prompt_logprobs and len(self.prompt_picks) < len(request.prompt) - 1

    def deliver(self, update: Update) -> None:
        if not self.started:
            self.started = True
            update.cached_tokens, update.prompt_picks = self.cached_tokens or 0, self.prompt_picks
        self.listener(update)


class Job(ABC):
    def __init__(self, ticket: Ticket, index: int = 0) -> None:
        self.ticket, self.index = ticket, index
        self.width = ticket.request.beam_width
        self.sequences: list[Sequence] = []  # empty unless it is running
        self.guesser: Guesser | None = None
        self.finished = False
        # Failures that struck while it was in flight, since it last got further.
        self.crashes = self.crashes_alone = 0
        self.known = Tokens(array("i", ticket.request.prompt))  # what an admission starts from

    @property
    def first_picked(self) -> int:
        """The first position that needs a pick. No cache hit may reach past it."""
        ticket = self.ticket
        return len(ticket.prompt_picks) if ticket.unscored else len(self.known.ids) - 1

    def opening(self, sequence: Sequence) -> Opening:
        request = self.ticket.request
        # Enough that `width` continuations are left even if a beam offers every way to end.
        endings = max(1, len(request.end_ids) + len(request.stop_ids) + len(request.stop))
        return Opening(
            sequence=sequence.id,
            history=sequence.tokens.ids[:],
            prompt_length=len(request.prompt),
            sampling=request.sampling,
            output_index=self.index,
            end_ids=tuple(request.end_ids),
            min_new_tokens=request.min_new_tokens,
            top=request.top_logprobs,
            branches=self.width + endings if self.width > 1 else 0,
        )

    def start(self, sequence: Sequence) -> None:
        self.sequences = [sequence]

    @abstractmethod
    def accept(self, rows: list[Row], picks: list[list[Pick]], books: Sequences) -> None:
        """Take the picks that follow each sequence's last known token and its guesses."""


class SampleJob(Job):
    """One output, a token at a time."""

    def __init__(self, ticket: Ticket, index: int, speculate: bool) -> None:
        super().__init__(ticket, index)
        self._output = Output(ticket.request)
        self.guesser = Guesser() if speculate else None

    def accept(self, rows: list[Row], picks: list[list[Pick]], books: Sequences) -> None:
        (sequence,), (row,), ids = self.sequences, rows, self.known.ids
        guesses = row.tokens[len(ids) - row.start :]
        update = Update(self.index)
        if self.ticket.limit == 0:  # the request only scores its prompt
            update.finish = Finish.LENGTH
        for pick, guess in zip(picks[0], [*guesses, None], strict=True):
            if update.finish:
                break
            ids.append(pick.token)
            self._output.add(pick, self.ticket.limit, update)
            if pick.token != guess:  # later picks followed a wrong guess
                break
        if self.guesser and guesses:
            self.guesser.learn(len(guesses), len(update.picks) - 1)
        sequence.scheduled = len(ids) - 1
        books.confirm(sequence, sequence.scheduled)
        self.crashes = self.crashes_alone = 0
        self.finished = update.finish is not None
        self.ticket.deliver(update)
