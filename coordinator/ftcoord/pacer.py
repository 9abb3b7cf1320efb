"""Keeps the writing of answers from holding up the steps.

A message to a client costs several times as much as a token costs the engine. If every stream wrote
each token as it came, a large batch would leave the devices waiting for the coordinator. So streams
take turns, at a bounded rate, and tokens that arrive while one waits join its next message.
"""

import asyncio
from collections import deque
from collections.abc import Callable

TURNS_PER_S = 2000  # of all streams together
BURST_S = 0.025  # unused turns are saved up for this long
AT_ONCE = 4  # then the event loop hears from the workers again


class Pacer:
    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._due = 0.0  # the time of the next turn, on the loop's clock

    def add(self, wake: Callable[[], None]) -> None:
        """Call `wake` after those that were added before it, and never in this pass of the loop."""
        if not self._waiting:
            asyncio.get_running_loop().call_at(self._due, self._release)
        self._waiting.append(wake)

    def _release(self) -> None:
        loop = asyncio.get_running_loop()
        count = min(AT_ONCE, len(self._waiting))
        for _ in range(count):
            self._waiting.popleft()()
        self._due = max(self._due, loop.time() - BURST_S) + count / TURNS_PER_S
        if self._waiting:
            loop.call_at(self._due, self._release)
