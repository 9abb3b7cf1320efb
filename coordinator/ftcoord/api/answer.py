"""The answer to one request, as it builds up from the engine's updates."""

from collections.abc import AsyncIterable, Sequence
from dataclasses import dataclass, field

from ftcluster.steps import SampledToken
from ftcoord.api.replies import Reply, ReplyParser
from ftcoord.engine.request import Finish, Request, Update


@dataclass
class Output:
    """A stretch of one output: what is new in it, or the whole of it."""

    index: int
    sampled: list[SampledToken] = field(default_factory=list)
    reply: Reply = field(default_factory=Reply)
    finish: Finish | None = None
    matched_stop: str | None = None
    score: float | None = None

    def extend(self, later: "Output") -> None:
        self.sampled += later.sampled
        self.reply.text += later.reply.text
        self.reply.reasoning += later.reply.reasoning
        self.reply.tool_calls += later.reply.tool_calls
        self.finish, self.matched_stop, self.score = later.finish, later.matched_stop, later.score


class Answer:
    def __init__(self, request: Request, parsers: Sequence[ReplyParser] = ()) -> None:
        """`parsers` has one for each output of a chat, and is empty otherwise."""
        self.request = request
        self.prompt_logprobs: list[SampledToken] = []
        self.cached_tokens = 0
        self.new_tokens = 0
        self._parsers = parsers

    def add(self, update: Update) -> Output:
        self.prompt_logprobs += update.prompt_logprobs
        self.cached_tokens += update.cached_tokens
        self.new_tokens += len(update.sampled)
        if self._parsers:
            reply = self._parsers[update.index].feed(update.text, update.finish is not None)
        else:
            reply = Reply(update.text)
        return Output(
            update.index, update.sampled, reply, update.finish, update.matched_stop, update.score
        )

    async def whole(self, updates: AsyncIterable[Update]) -> list[Output]:
        outputs: dict[int, Output] = {}
        async for update in updates:
            outputs.setdefault(update.index, Output(update.index)).extend(self.add(update))
        return [outputs[index] for index in sorted(outputs)]

    def size(self, tokens: int) -> int:
        """A measure of the work of writing out this many tokens."""
        return tokens * (1 + self.request.top_logprobs)
