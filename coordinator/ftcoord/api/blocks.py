"""A chat's reply as a list of blocks, which is how the Responses and Messages APIs both show it.

A Writer spells the blocks as one API's events. A whole response is what those events add up to.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ftcoord.api import sse
from ftcoord.api.answer import Answer, Output
from ftcoord.api.bodies import Json
from ftcoord.engine.events import Event, Reasoning, Text, ToolCall
from ftcoord.engine.request import Finish
from ftcoord.errors import RequestError
from ftcoord.service import Generation, Service

Prose = type[Text | Reasoning]

# Agents give up on a silent stream, and a long prompt or a long call keeps one silent.
HEARTBEAT_S = 10.0


class Writer(ABC):
    """Each method yields the events to send. `whole` is the response as it stands."""

    whole: Json

    def __init__(self, answer: Answer) -> None:
        self.answer = answer
        self._open: Prose | None = None
        self._pieces: list[str] = []

    def write(self, output: Output) -> Iterator[Json]:
        for event in filter(self.shows, output.events):
            if type(event) is not self._open:
                yield from self._close(cut_short=False)
            if isinstance(event, ToolCall):
                yield from self.call(event)
                continue
            if self._open is None:
                self._open = type(event)
                yield from self.open_block(self._open)
            self._pieces.append(event.text)
            yield self.delta(self._open, event.text)
        if output.finish:
            yield from self._close(cut_short=output.finish is Finish.LENGTH)
            yield from self.finish(output)

    def _close(self, cut_short: bool) -> Iterator[Json]:
        if self._open:
            yield from self.close_block(self._open, "".join(self._pieces), cut_short)
        self._open, self._pieces = None, []

    def shows(self, event: Event) -> bool:
        return True

    @abstractmethod
    def start(self) -> Iterator[Json]: ...

    @abstractmethod
    def open_block(self, kind: Prose) -> Iterator[Json]: ...

    @abstractmethod
    def delta(self, kind: Prose, text: str) -> Json: ...

    @abstractmethod
    def close_block(self, kind: Prose, text: str, cut_short: bool) -> Iterator[Json]: ...

    @abstractmethod
    def call(self, call: ToolCall) -> Iterator[Json]: ...

    @abstractmethod
    def finish(self, output: Output) -> Iterator[Json]: ...

    @abstractmethod
    def heartbeat(self) -> Json: ...

    @abstractmethod
    def failure(self, error: RequestError) -> Json: ...


@dataclass
class Exchange:
    """An ASGI response. Its request runs only while it is being sent, so none can be left over."""

    service: Service
    writer: Writer
    streamed: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.service.submit(self.writer.answer.request) as updates:
            if self.streamed:
                return await self._stream(updates, sse.EventStream(send))
            [output] = await self.writer.answer.whole(updates)
        for _ in self.writer.write(output):
            pass
        content = sse.to_bytes(sse.encode(self.writer.whole))
        return await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, updates: Generation, stream: sse.EventStream) -> None:
        writer = self.writer
        try:
            while True:
                output = await self._next_news(updates)
                text = "" if stream.started else framed(writer.start())
                text += framed(writer.write(output) if output else [writer.heartbeat()])
                finished = bool(output and output.finish)
                await stream.send(text, last=finished)
                if finished:
                    return
        except RequestError as error:
            if not stream.started:
                raise
            await stream.send(framed([writer.failure(error)]), last=True)

    async def _next_news(self, updates: Generation) -> Output | None:
        """The next output that the client would see, or None when a heartbeat is due first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                async for update in updates:
                    output = self.writer.answer.add(update)
                    if output.finish or any(map(self.writer.shows, output.events)):
                        return output
        return None


def framed(events: Iterable[Json]) -> str:
    """Each event is encoded before the next is made, so a later one may change what it holds."""
    return "".join(sse.event(sse.encode(event), event["type"]) for event in events)
