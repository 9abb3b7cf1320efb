"""The bytes of one socket, in the clear or under TLS."""

import fcntl
import math
import select
import socket
import ssl
import struct
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_PIECE_BYTES = 1 << 20  # to one call of the kernel
_TCP_INFO = struct.Struct("=148x I 8x Q")  # tcpi_min_rtt and tcpi_delivery_rate, of linux/tcp.h


class Flow(NamedTuple):
    """What the kernel knows of the bytes that are on their way out."""

    unacknowledged_bytes: int
    shortest_trip_s: float
    bytes_per_s: int


class Stream:
    """For one thread at a time, except `abort`. Every failure is an OSError."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self.timeout_s: float | None = None  # for each wait
        self.on_read: Callable[[int], None] = lambda _: None  # hears of each piece's size

    def expect_progress(self, timeout_s: float) -> None:
        """Have the kernel end the connection once the peer's host acknowledges nothing so long."""
        period_s = min(math.ceil(timeout_s / 4), 60)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, period_s)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, period_s)
        patience_ms = min(math.ceil(timeout_s * 1000), 2**31 - 1)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)

    def start_tls(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """With no name, this side is the server."""
        secure = self._socket = context.wrap_socket(
            self._socket,
            server_side=server_name is None,
            server_hostname=server_name,
            do_handshake_on_connect=False,
        )
        while True:
            try:
                secure.do_handshake()
            except ssl.SSLWantReadError:
                self._wait(select.POLLIN)
            except ssl.SSLWantWriteError:
                self._wait(select.POLLOUT)
            else:
                return

    def read_some(self, into: memoryview) -> int:
        """Read what has arrived, which may be nothing."""
        try:
            count = self._socket.recv_into(into[:_PIECE_BYTES])
        except (BlockingIOError, ssl.SSLWantReadError):
            return 0
        if not count:
            raise ConnectionResetError("the connection was closed")
        self.on_read(count)
        return count

    def read(self, into: memoryview) -> None:
        while into:
            count = self.read_some(into)
            if not count:
                self._wait(select.POLLIN)
            into = into[count:]

    def write_some(self, data: memoryview) -> memoryview:
        """Write what the kernel takes at once. Return the rest, which must be written next."""
        with suppress(BlockingIOError, ssl.SSLWantWriteError):
            while data:
                data = data[self._socket.send(data[:_PIECE_BYTES]) :]
        return data

    def write(self, data: memoryview) -> None:
        while data := self.write_some(data):
            self._wait(select.POLLOUT)

    def is_readable(self) -> bool:
        """Whether bytes have arrived, or the connection has ended."""
        return self._poll(select.POLLIN, 0)

    def pause(self, seconds: float) -> None:
        """Sleep, unless the connection ends."""
        if self._poll(select.POLLHUP, seconds):
            raise ConnectionResetError("the connection was closed")

    def flow(self) -> Flow:
        queued = fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))
        info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        trip_us, rate = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        return Flow(struct.unpack("i", queued)[0], trip_us / 1e6, rate)

    def fileno(self) -> int:
        return self._socket.fileno()

    def abort(self) -> None:
        """End the connection, and with it any wait of the thread that owns it."""
        with suppress(OSError):
            # An SSLSocket's own method would drop its TLS state under that thread.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _wait(self, event: int) -> None:
        if not self._poll(event, self.timeout_s):
            raise TimeoutError(f"no answer for {self.timeout_s:g} s")

    def _poll(self, event: int, timeout_s: float | None) -> bool:
        poller = select.poll()
        poller.register(self._socket, event)
        return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))
