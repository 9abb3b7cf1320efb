"""The checkpoints in a worker's cache: who uses them, and pruning those that nobody does.

A worker holds a lease on each that it uses: a file in CHECKPOINT/leases that it keeps locked, and
touches every minute. Its lock says exactly whether it lives, but only to its own host and only
where locks work. Everybody else goes by the time.
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from ftcluster import linux
from ftcluster.lock import cache_lock

FORMAT = "weights-v1"
_FOLDER_NAME = re.compile(r"[0-9a-f]+(\.pruned-[0-9a-f]+)?")
_RENEW_S, _TERM_S = 60, 15 * 60  # the term allows for clocks that differ


class Cached(NamedTuple):
    folder: Path
    model: str  # empty if no worker has noted it
    size: int
    last_used: float
    users: list[str]


class Lease:
    """Keeps a checkpoint from being pruned, until `release` or the end of the process."""

    def __init__(self, folder: Path, model: str) -> None:
        self.path = folder / "leases" / secrets.token_hex(8)
        self._released = threading.Event()
        with _pruning_lock(folder):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("x")
            with suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_EX)
            holder = f"process {os.getpid()} on {socket.gethostname()}"
            locked_on = linux.machine_id() if _is_locked(self.path) else None
            print(
                json.dumps({"holder": holder, "locked_on": locked_on}), file=self._file, flush=True
            )
            with suppress(OSError):  # it may be another user's
                (self.path.parent / "model").write_text(model, errors="replace")
        threading.Thread(target=self._renew, name="lease", daemon=True).start()

    def release(self) -> None:
        self._released.set()
        with suppress(OSError), self._file:
            self.path.unlink()

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_S):
            with suppress(OSError):
                os.utime(self.path)


def cached_checkpoints(cache_dir: Path) -> list[Cached]:
    """The most recently used first."""
    found = []
    for folder in (cache_dir / FORMAT).glob("*"):
        if _FOLDER_NAME.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            with suppress(FileNotFoundError):  # pruned just now
                found.append(_describe(folder))
    return sorted(found, key=lambda each: -each.last_used)


def prune(folder: Path) -> bool:
    """Delete a checkpoint unless it is in use, and return whether it is gone."""
    name = folder.name.partition(".")[0]
    doomed = folder.with_name(f"{name}.pruned-{secrets.token_hex(4)}")
    with suppress(FileNotFoundError):  # another has pruned it
        with _pruning_lock(folder):
            if any(_users(folder)):
                return False
            folder.rename(doomed)  # so that no worker has to wait for a slow disk
        shutil.rmtree(doomed)
    return True


def _pruning_lock(folder: Path) -> AbstractContextManager[None]:
    """No lease begins between the look for leases and the deletion."""
    return cache_lock(folder.parent.with_suffix(".lock"), lambda _: None)


def _describe(folder: Path) -> Cached:
    size, last_used = 0, folder.stat().st_mtime
    for path in [*folder.iterdir(), *folder.glob("leases/*")]:
        with suppress(FileNotFoundError):  # a partial file that is now whole
            status = path.stat()
            size += status.st_size if path.parent == folder and path.is_file() else 0
            last_used = max(last_used, status.st_mtime)
    model = ""
    with suppress(FileNotFoundError):
        model = (folder / "leases" / "model").read_text(errors="replace")
    return Cached(folder, model, size, last_used, list(_users(folder)))


def _users(folder: Path) -> Iterator[str]:
    for path in folder.glob("leases/*"):
        with suppress(FileNotFoundError):  # released just now
            if path.name != "model" and (holder := _live_holder(path)):
                yield holder


def _live_holder(lease: Path) -> str | None:
    try:
        note = json.loads(lease.read_bytes())
        holder, lock_tells = str(note["holder"]), note["locked_on"] == linux.machine_id()
    except (PermissionError, ValueError, LookupError, TypeError):
        holder, lock_tells = "a worker", False
    is_recent = time.time() - lease.stat().st_mtime < _TERM_S
    return holder if _is_locked(lease) or (is_recent and not lock_tells) else None


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
