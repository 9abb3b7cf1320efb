"""Where the daemons keep their files. A host may offer no home, and nowhere to write."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ftcluster.errors import UserError


def expand_home(path: Path | str) -> Path:
    """A user with no home gets the root folder for one, as in a container."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser would raise)
    return Path("/", *expanded.parts[1:]) if expanded.parts[:1] == ("~",) else expanded


def default_cache_dir() -> Path:
    """The user's cache folder, by the XDG convention."""
    return expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "ftcluster"


@contextmanager
def temporary_folder(purpose: str) -> Iterator[Path]:
    try:
        folder = tempfile.TemporaryDirectory(prefix="ftcluster-")
    except OSError:
        raise UserError(
            f"{purpose} needs a temporary folder; set TMPDIR to one that this user can write to"
        ) from None
    with folder:
        yield Path(folder.name)
