import shutil
import subprocess
from pathlib import Path

import pytest

RELEASE = "7d88fba"


@pytest.fixture(scope="package")
def release(tmp_path_factory):
    """The release's source tree, out of git's history."""
    git = ["git", "-C", Path(__file__).parents[2]]
    find = [*git, "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    if not shutil.which("git") or subprocess.run(find, capture_output=True).returncode:
        pytest.skip(f"this copy's git history lacks release {RELEASE}: try `git fetch --unshallow`")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output([*git, "archive", RELEASE, ":!tests"])
    subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
    return folder
