"""The one request type that every API is an adapter for, and the updates that answer it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ftcluster.sampling import Sampling
from ftcluster.steps import SampledToken, Span
from ftcoord.engine.events import Event, text_of

if TYPE_CHECKING:
    from ftcoord.engine.output import Output


class Detokenizer(Protocol):
    def step(self, token: int) -> str:
        """The text that a token adds. It is empty while a character is incomplete."""

    def flush(self) -> str:
        """Whatever was held back, at the end of the output."""


class Parser(Protocol):
    """Takes a chat's reply apart."""

    @property
    def thinking(self) -> bool: ...

    def feed(self, text: str, last: bool) -> list[Event]: ...


class Resumed(NamedTuple):
    """Where an output stood when its answer broke off."""

    tokens: Sequence[int]
    output: "Output"  # which has followed those


@dataclass(frozen=True)
class Request:
    """A request that has been checked, tokenized, and given its defaults."""

    id: str  # for logs; clients choose it, so it need not be unique
    prompt: Sequence[int]
    max_new_tokens: int | None = None  # None: up to the context; 0: only score the prompt
    sampling: Sampling = field(default_factory=Sampling)
    end_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()  # matched within the answer
    stop_ids: tuple[tuple[int, ...], ...] = ()  # matched within the output
    min_new_tokens: int = 0
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    n: int = 1  # outputs: independent samples, or the best n of the beams
    beam_width: int = 1
    length_penalty: float = 1.0
    grammar: str = ""  # that each output must follow, as llguidance takes it
    span: Span = field(default_factory=Span)
    # Starts the text of one output, given the ids that precede it. None: ids only.
    detokenizer: Callable[[Sequence[int]], Detokenizer] | None = None
    parser: Callable[[], Parser] | None = None  # None: all the text is the answer
    resumed: Mapping[int, Resumed] | None = None  # by index. The outputs that it lacks have ended.

    @property
    def indexes(self) -> Sequence[int]:
        """The outputs that are to be made."""
        return range(self.n) if self.resumed is None else list(self.resumed)


class Finish(Enum):
    END_ID = "end_id"
    STOP = "stop"
    LENGTH = "length"


@dataclass
class Update:
    """What is new in one output. Beams arrive whole, best first, when the search ends."""

    index: int
    sampled: list[SampledToken] = field(default_factory=list)  # an end id or stop ids included
    events: list[Event] = field(default_factory=list)  # without an end id or a stop string
    reasoning_tokens: int = 0  # of `sampled`
    finish: Finish | None = None
    matched_stop: str | None = None  # the stop string that ended it
    score: float | None = None  # of a beam
    # These two are set in the request's first update.
    cached_tokens: int = 0
    prompt_logprobs: list[SampledToken] = field(default_factory=list)  # of prompt[1:]

    @property
    def text(self) -> str:
        return text_of(self.events)

    def extend(self, later: "Update") -> None:
        self.sampled += later.sampled
        self.events += later.events
        self.reasoning_tokens += later.reasoning_tokens
        self.finish, self.matched_stop = later.finish, later.matched_stop
