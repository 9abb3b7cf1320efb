"""Memory for payloads that arrive. Faulting in fresh pages takes as long as the transfer itself."""

import weakref
from collections import deque

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_SMALL_BYTES = 1 << 20  # malloc recycles these by itself
_KEPT = 3  # one that arrives, one that waits, and one in use


class Buffers:
    """One thread takes them, and any may drop them."""

    def __init__(self) -> None:
        self._free: deque[Bytes] = deque(maxlen=_KEPT)

    def take(self, size: int) -> Bytes:
        """The memory is used again once this array and all views of it are gone."""
        if size <= _SMALL_BYTES:
            return np.empty(size, np.uint8)
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.uint8)
        lent = np.frombuffer(memory.data, np.uint8, size)  # its views refer to it, not to `memory`
        weakref.finalize(lent, self._free.append, memory)
        return lent
