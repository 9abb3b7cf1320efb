"""The answer to one request, as it builds up from the engine's updates."""

from array import array
from collections import Counter
from collections.abc import AsyncIterable
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import NamedTuple

from ftcluster.steps import SampledToken
from ftcoord.engine.events import Event, Reasoning, ToolCall, joined, text_of
from ftcoord.engine.request import Finish, Request, Update


class Reply(NamedTuple):
    """Events, summed up by their kind."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]


@dataclass
class Output:
    """A stretch of one output: what is new in it, or the whole of it."""

    index: int
    sampled: list[SampledToken] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    finish: Finish | None = None
    matched_stop: str | None = None
    score: float | None = None
    called: bool = False  # the output has made a call, in this stretch or before it

    @property
    def reply(self) -> Reply:
        calls = [event for event in self.events if isinstance(event, ToolCall)]
        return Reply(text_of(self.events), text_of(self.events, Reasoning), calls)

    def extend(self, later: "Output") -> None:
        self.sampled += later.sampled
        self.events += later.events
        self.finish, self.matched_stop, self.score = later.finish, later.matched_stop, later.score
        self.called = later.called


class Answer:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.prompt_logprobs: list[SampledToken] = []
        self.cached_tokens = 0
        self.new_tokens = 0
        self.reasoning_tokens = 0  # of new_tokens
        self._calls = Counter[int]()  # by output

    def add(self, update: Update) -> Output:
        self.prompt_logprobs += update.prompt_logprobs
        self.cached_tokens += update.cached_tokens
        self.new_tokens += len(update.sampled)
        self.reasoning_tokens += update.reasoning_tokens
        events = [
            self._identified(event, update.index) if isinstance(event, ToolCall) else event
            for event in update.events
        ]
        return Output(
            update.index,
            update.sampled,
            joined(events),
            update.finish,
            update.matched_stop,
            update.score,
            called=update.index in self._calls,
        )

    async def whole(self, updates: AsyncIterable[Update]) -> list[Output]:
        outputs: dict[int, Output] = {}
        async for update in updates:
            outputs.setdefault(update.index, Output(update.index)).extend(self.add(update))
        for output in outputs.values():
            output.events = joined(output.events)
        return [outputs[index] for index in sorted(outputs)]

    def size(self, tokens: int) -> int:
        """A measure of the work of writing out this many tokens."""
        return tokens * (1 + self.request.top_logprobs)

    def _identified(self, call: ToolCall, index: int) -> ToolCall:
        """A call's id follows from its request, so a resumed answer gives the same one."""
        self._calls[index] += 1
        digest = blake2b(
            repr((self.request.id, index, self._calls[index])).encode(), digest_size=12
        )
        digest.update(array("i", self.request.prompt))  # a client may give every turn the same id
        return replace(call, id=f"call_{digest.hexdigest()}")
