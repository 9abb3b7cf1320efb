"""Messages on a stream. Each is a small head, and a payload that is never copied on its way.

head's size: uint32 | payload's size: uint32 | is a refusal: uint8 | head | payload
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcluster.network import MAX_HOP_BYTES
from ftworker.links.buffers import Buffers, Bytes
from ftworker.links.stream import Stream

PREFACE = b"ftlink\r\n"  # a dialer's first bytes, which tell it from a gRPC client

_SIZES = struct.Struct("<II?")
_JOINED_BYTES = 1 << 16  # up to here, a copy costs less than a second packet
_FAREWELL_S = 2.0

# A background connection may keep the link's queue this long, or else hold the least in flight.
_QUEUE_S, _LEAST_IN_FLIGHT_BYTES = 0.002, 8 << 10
_PAUSE_S = 0.001

Payload = NDArray[Any] | bytes


class Message(NamedTuple):
    head: bytes
    payload: Bytes  # the receiver's to keep and to change


class Refused(ConnectionError):
    """The peer has ended the connection, and said why."""


def frame(head: bytes, *payload: Payload, refusal: bool = False) -> list[memoryview]:
    """A message as the runs of bytes to write. They refer to the payload's own memory."""
    runs = [_bytes_of(part) for part in payload]
    size = sum(map(len, runs))
    if len(head) + size > MAX_HOP_BYTES:
        raise ConnectionError(f"a message of {len(head) + size} bytes is too large for a link")
    opening = _SIZES.pack(len(head), size, refusal) + head
    if size <= _JOINED_BYTES:
        return [memoryview(b"".join([opening, *runs]))]
    return [memoryview(opening), *runs]


def _bytes_of(part: Payload) -> memoryview:
    if isinstance(part, bytes):
        return memoryview(part)
    return np.ascontiguousarray(part).reshape(-1).view(np.uint8).data


class Connection:
    """For one thread at a time, except `abort`. Every failure is an OSError.

    A `background` connection yields to all other traffic on a slow link. It keeps only as many
    bytes in flight as the link delivers in its shortest round trip and 2 ms more. So a step never
    queues behind more than that, and the longer that others make the queue, the less it sends.
    """

    def __init__(self, stream: Stream, *, background: bool = False) -> None:
        self.stream, self.background = stream, background
        self.allocate: Callable[[int], Bytes] = Buffers().take  # the memory for each payload

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.stream.close()

    def send(self, head: bytes, *payload: Payload) -> None:
        """The payload's parts arrive as one. This returns when the kernel has taken them."""
        write = self._trickle if self.background else self.stream.write
        for run in frame(head, *payload):
            write(run)

    def receive(self, limit_bytes: int = MAX_HOP_BYTES) -> Message:
        sizes = bytearray(_SIZES.size)
        self.stream.read(memoryview(sizes))
        head_size, payload_size, is_refusal = _SIZES.unpack(sizes)
        if (size := head_size + payload_size) > limit_bytes:
            raise ConnectionError(f"a message of {size} bytes is past the limit of {limit_bytes}")
        head, payload = bytearray(head_size), self.allocate(payload_size)
        self.stream.read(memoryview(head))
        self.stream.read(payload.data)
        if is_refusal:
            raise Refused(head.decode(errors="replace"))
        return Message(bytes(head), payload)

    def refuse(self, cause: str) -> None:
        """Make the peer's next `receive` raise Refused. Nothing can be sent after this."""
        self.stream.timeout_s, deadline = _FAREWELL_S, time.monotonic() + _FAREWELL_S
        with suppress(OSError):
            self.stream.write(*frame(cause.encode(), refusal=True))
            # To close on unread bytes would reset the connection, and could lose the cause.
            unread = memoryview(bytearray(_JOINED_BYTES))
            while time.monotonic() < deadline:
                self.stream.read(unread)

    def abort(self) -> None:
        """From any thread: make a `send` or `receive` fail, now or when it is called."""
        self.stream.abort()

    def _trickle(self, data: memoryview) -> None:
        while data:
            flow = self.stream.flow()
            window = int(flow.bytes_per_s * (flow.shortest_trip_s + _QUEUE_S))
            half = max(window, _LEAST_IN_FLIGHT_BYTES) // 2
            if flow.unacknowledged_bytes <= half:
                self.stream.write(data[:half])
                data = data[half:]
            else:
                self.stream.pause(_PAUSE_S)
