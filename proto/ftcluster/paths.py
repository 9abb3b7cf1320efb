"""Where the daemons keep their files."""

import os
from pathlib import Path


def default_cache_dir() -> Path:
    """The user's cache folder, by the XDG convention."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ftcluster"
