"""The files of a checkpoint or a tokenizer, wherever they come from."""

import hashlib
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

from ftcluster.errors import UserError
from ftcluster.lock import cache_lock
from ftcoord.checkpoints.settings import Settings

log = logging.getLogger(__name__)

Report = Callable[[str], None]


class Repository:
    """A folder that holds all the files it ever will. `hub.HubRepository` fetches on demand."""

    immutable = False  # whether a file's path stands for its content

    def __init__(
        self, name: str, folder: Path, lock: Path, report: Report, choice: str | None = None
    ) -> None:
        self.name, self.folder = name, folder
        self.choice = choice  # a GGUF file's name, or the end of it, such as Q4_K_M
        self.names: Collection[str] = names_in(folder)
        self._lock, self._report = lock, report

    def __str__(self) -> str:
        return self.name

    def fetch(self, names: Sequence[str]) -> list[Path]:
        for name in names:
            if name not in self.names:
                raise self.lacking(f"lacks the file {name}", "copy or fetch it again")
        return [self.folder / name for name in names]

    def lacking(self, what: str, cure: str) -> Exception:
        """The error for a file that is not among `names`."""
        return UserError(f"{self} {what}; {cure}")

    @contextmanager
    def peek(self, name: str, most_bytes: int) -> Iterator[tuple[IO[bytes], int]]:
        """The start of a file and the size of all of it, without fetching the rest."""
        with (self.folder / name).open("rb") as stream:
            yield stream, os.fstat(stream.fileno()).st_size

    def label(self, name: str) -> str:
        """What a message calls a file."""
        return str(self.folder / name)

    def settings(self, name: str) -> Settings:
        """The settings in a JSON file, or none if there is no such file."""
        if name in self.names:
            self.fetch([name])
        return Settings.read(self.folder / name)

    def keep(self) -> None:
        """All that is needed is here and sound: make it what an offline start will find."""

    def version(self, files: Sequence[Path]) -> str:
        """Changes whenever the files do. Unlike the modification time, ctime cannot be set back."""
        statuses = [(str(path), path.stat()) for path in files]
        return repr([(p, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for p, s in statuses])

    def locked(self) -> AbstractContextManager[None]:
        """The one lock of this model, which every coordinator that shares the cache respects."""
        told = None

        def waiting(holder: str) -> None:
            nonlocal told
            if holder != told:
                told = holder
                log.info(line := f"waiting for {holder}, which holds the lock on {self}")
                self._report(line)

        return cache_lock(self._lock, waiting)


def names_in(folder: Path) -> set[str]:
    """GGUF files count one level down too. Dangling and forbidden links do not."""
    paths = [*folder.iterdir(), *folder.glob("*/*.gguf")]
    return {str(path.relative_to(folder)) for path in paths if os.path.exists(path)}  # noqa: PTH110


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:24]
