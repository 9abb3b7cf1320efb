"""`ftworker cache`, and the leases that keep it off what a worker uses."""

import fcntl
import json
import os
import subprocess
import sys
import time

import pytest

from ftcluster import __version__
from ftworker import cache
from tests.support.cluster import BIN, wait_for


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "weights-v1" / "3f9c"
    folder.mkdir(parents=True)
    (folder / "head.weight").write_bytes(bytes(2048))
    return folder


def ftworker(*arguments):
    return subprocess.run([BIN / "ftworker", *arguments], capture_output=True, text=True)


def age(path):
    os.utime(path, (time.time() - 3600,) * 2)


@pytest.mark.parametrize("program", ["ftcoord", "ftworker", "ftctl"])
def test_each_command_tells_its_version(program):
    printed = subprocess.check_output([BIN / program, "--version"], text=True)
    assert printed == f"{program} {__version__}\n"


def test_pruning_spares_a_checkpoint_for_just_as_long_as_its_user_lives(tmp_path, folder):
    others = [tmp_path / "tuning.json", folder.parent / "notes", folder.parent / "abc"]
    others[0].touch(), others[1].mkdir(), others[2].symlink_to(others[1])
    code = (
        "import sys, pathlib; from ftworker.cache import Lease;"
        "lease = Lease(pathlib.Path(sys.argv[1]), 'org/model\\x1b'); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, folder], **pipes) as user:
        user.stdout.readline()
        for lease in folder.glob("leases/*"):
            age(lease)  # as when the worker is paused
        line, total = ftworker("cache", "--prune", "--cache-dir", tmp_path).stdout.splitlines()
        user.kill()
    assert " ".join(line.split()).startswith(
        f"3f9c 2.0 KiB org/model? in use by process {user.pid}"
    )
    assert total == f"freed 0 B; {tmp_path} holds 2.0 KiB of weights"

    assert "last used" in ftworker("--cache-dir", tmp_path, "cache").stdout and folder.exists()
    line, total = ftworker("cache", "--prune", "--cache-dir", tmp_path).stdout.splitlines()
    assert line.endswith("deleted") and total.startswith("freed 2.0 KiB")
    assert set(folder.parent.iterdir()) == set(others[1:]) and others[0].exists()


def test_a_released_lease_holds_nothing_and_another_still_does(folder):
    first, second = cache.Lease(folder, "m"), cache.Lease(folder, "m")
    first.release()
    assert not cache.prune(folder)
    second.release()
    assert cache.prune(folder) and not folder.exists()


def test_where_locks_do_nothing_a_lease_lasts_while_it_is_renewed(folder, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(cache, "_RENEW_S", 0.01)
    lease = cache.Lease(folder, "m")
    age(lease.path)
    wait_for(lambda: time.time() - lease.path.stat().st_mtime < 60, "its renewal")
    assert not cache.prune(folder)
    lease.release()


@pytest.mark.parametrize("note", [json.dumps({"holder": "h", "locked_on": "far"}), "", "[]"])
def test_the_lease_of_another_host_counts_until_it_lapses(folder, note):
    lease = folder / "leases" / "0a"
    lease.parent.mkdir()
    lease.write_text(note)
    assert not cache.prune(folder)
    age(lease)
    assert cache.prune(folder)


def test_a_cache_that_was_never_made_is_empty_and_stays_unmade(tmp_path):
    result = ftworker("cache", "--prune", "--cache-dir", tmp_path / "none")
    assert (result.returncode, list(tmp_path.iterdir())) == (0, [])
