"""The lock under which processes fill a cache that they share.

It saves work and guards no result. Files appear by atomic rename, so where locking is impossible
or does nothing, as on some network file systems, the cost is a second download.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_POLL_S = 0.2


@contextmanager
def cache_lock(path: Path, waiting: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock at `path`. Until it is free, keep calling `waiting` with who holds it."""
    lock, note = FileLock(path, fallback_to_soft=False), path.with_suffix(".holder")
    while not _acquire(lock):
        waiting(_holder(note))
    try:
        with suppress(OSError):
            note.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        with suppress(OSError):
            note.unlink()
        lock.release()


def _acquire(lock: FileLock) -> bool:
    """Whether to go ahead: with the lock, or without one where it cannot be had."""
    try:
        lock.acquire(timeout=_POLL_S)
    except (OSError, NotImplementedError) as error:
        return not isinstance(error, Timeout)
    return True


def _holder(note: Path) -> str:
    with suppress(OSError):
        if holder := note.read_text(errors="replace"):
            return holder
    return "another process"
