"""Server-sent events."""

import json

from starlette.types import Send

encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the tokens back
]


class EventStream:
    """The headers wait for the first event, so an early error keeps its status."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send

    async def send(self, text: str, last: bool = False) -> None:
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        message = {"type": "http.response.body", "body": to_bytes(text), "more_body": not last}
        await self._send(message)


def to_bytes(json_text: str) -> bytes:
    """An answer may repeat half of a surrogate pair. Its escape in Python is the one in JSON."""
    return json_text.encode(errors="backslashreplace")


def event(data: str, name: str = "") -> str:
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"
