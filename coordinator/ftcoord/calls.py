"""The clients' calls in progress, and the bounds that keep one client from taking all there is.

A call takes a place in a pool, and memory for its request and for what it has not yet sent of its
answer. When either runs out, the call that is ended is the greediest client's, whoever asked last.
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

from ftcluster.network import Address
from ftcluster.sizes import format_bytes
from ftcoord.errors import OutOfMemory, RequestError, TimedOut, TooManyCalls

T = TypeVar("T")

# The slowest transfer that is waited for: each 16 KiB adds a second to the time allowed.
_SLOWEST_BYTES_PER_S = 16 << 10

current_call: ContextVar["Call"] = ContextVar("current_call")


class Call:
    def __init__(self, calls: "Calls", peer: Address) -> None:
        self.peer = peer
        self.held = 0  # bytes
        self.error: RequestError | None = None  # why it was ended
        self.writing = False  # stays true if a write was cut short
        self.scope = asyncio.timeout(None)
        self._calls = calls
        self._outgoing = 0  # of `held`, what the next write frees
        self._waiting_since: float | None = None
        self._transferred = 0  # in this wait

    def hold(self, size: int) -> None:
        """Count memory against the call. A negative size gives it back."""
        if self.error is None:
            self.held += size
            self._calls.count(size)

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.hold(size)
        try:
            yield
        finally:
            self.hold(-size)

    def free_on_write(self, size: int) -> None:
        """This much of what it holds has become part of the next message to the client."""
        self._outgoing += size

    def received(self, size: int) -> None:
        self._transferred += size
        self.hold(size)

    async def read(self, reading: Awaitable[T]) -> T:
        """Wait for the client to send its request."""
        self._waiting_since, self._transferred = time.monotonic(), 0
        try:
            return await reading
        finally:
            self._waiting_since = None

    async def write(self, writing: Awaitable[None], size: int) -> None:
        """Wait for the client to take `size` bytes."""
        self._waiting_since, self._transferred = time.monotonic(), size
        self.writing = True
        await writing
        self.writing, self._waiting_since = False, None
        self.hold(-self._outgoing)
        self._outgoing = 0

    def waited_s(self) -> int:
        """For how many whole seconds it has been waiting for its client."""
        return 0 if self._waiting_since is None else int(time.monotonic() - self._waiting_since)

    def is_overdue(self, timeout_s: float) -> bool:
        return self.waited_s() >= timeout_s + self._transferred // _SLOWEST_BYTES_PER_S


class Pool:
    """Room for a number of calls."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.calls: dict[Call, None] = {}  # oldest first

    def greediest(self) -> Call:
        """On the connection with the most calls, the one that stalled first, or else the newest."""
        shares = Counter(call.peer for call in self.calls)
        return max(reversed(self.calls), key=lambda call: (shares[call.peer], call.waited_s()))


class Pools(NamedTuple):
    """A port's. Health checks, scrapes and the like have room that generation cannot take."""

    calls: Pool
    probes: Pool


class Calls:
    def __init__(self, max_bytes: int, timeout_s: float) -> None:
        self.max_bytes = max_bytes
        self.held = 0
        self._timeout_s = timeout_s
        self._pools: dict[Call, Pool] = {}

    def __len__(self) -> int:
        return len(self._pools)

    @asynccontextmanager
    async def admit(self, pool: Pool, peer: Address) -> AsyncIterator[Call]:
        """Run a call. If it is ended, its work is cancelled and a RequestError says why."""
        call = Call(self, peer)
        token = current_call.set(call)
        try:
            async with call.scope:
                self._pools[call] = pool
                pool.calls[call] = None
                if len(pool.calls) > pool.size:
                    full = f"{pool.size} calls are in progress, which is the limit: try again soon"
                    self._end(pool.greediest(), TooManyCalls(full))
                if call.error:
                    raise call.error
                yield call
        except TimeoutError as timeout:
            raise call.error or timeout from None
        finally:
            self._remove(call)
            current_call.reset(token)

    def count(self, size: int) -> None:
        self.held += size
        while self.held > self.max_bytes:
            call = self._largest_holder()
            problem = (
                f"requests and unsent answers fill max_client_memory "
                f"({format_bytes(self.max_bytes)}), and this call held {format_bytes(call.held)}: "
                "ask for less at once, or stream the answer and read it as it comes"
            )
            self._end(call, OutOfMemory(problem))

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(1)
            for call in [call for call in self._pools if call.is_overdue(self._timeout_s)]:
                what = "read its answer" if call.writing else "send its request"
                problem = f"the client took over {self._timeout_s:g} s (client_timeout_s) to {what}"
                self._end(call, TimedOut(problem))

    def _largest_holder(self) -> Call:
        """Of the host that holds the most. A call counts for more the longer it has stalled."""
        shares = Counter[str]()
        for call in self._pools:
            shares[call.peer.host] += call.held
        return max(
            self._pools,
            key=lambda call: (shares[call.peer.host], call.held * (1 + call.waited_s())),
        )

    def _end(self, call: Call, error: RequestError) -> None:
        call.error = error
        call.scope.reschedule(0)
        self._remove(call)

    def _remove(self, call: Call) -> None:
        if pool := self._pools.pop(call, None):
            del pool.calls[call]
            self.held -= call.held
