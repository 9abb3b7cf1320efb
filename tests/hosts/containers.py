"""The parts of a container, as prefixes of a command. Each vanishes with the test."""

import os
import secrets
import shlex
import subprocess
from contextlib import contextmanager

import pytest

from ftcluster import cgroups
from tests.support.cluster import wait_for

UNKNOWN_USER = 54321

# `bind` keeps each remount inside the namespace. The user's ids are mapped through /proc.
READ_ONLY = """
findmnt --list --noheadings --output TARGET | grep -v ^/proc | while read -r target; do
  mount -o remount,bind,ro "$target" 2>/dev/null || true
done
"""


def needs_root():
    if os.geteuid() or subprocess.run(["unshare", "--mount", "--user", "true"]).returncode:
        pytest.skip("needs root, and user and mount namespaces")


def script(text):
    return ["sh", "-ec", f'{text}\nexec "$@"', "sh"]


def bare(*mounts, then=()):
    """No passwd entry, no home, no privileges, and nothing to write to but `mounts`."""
    unset = [f"--unset={name}" for name in os.environ if name.startswith(("HF_", "XDG_", "TMP"))]
    unset += ["--unset=HOME", "--unset=USER", "--unset=LOGNAME"]
    ids = [f"--map-user={UNKNOWN_USER}", f"--map-group={UNKNOWN_USER}"]
    mounting = "\n".join([READ_ONLY, *(shlex.join(["mount", *map(str, m)]) for m in mounts)])
    becoming = ["unshare", *ids, "env", "--chdir=/", *unset]
    return ["unshare", "--mount", *script(mounting), *then, *becoming]


@contextmanager
def child_group(parent):
    folder = parent / f"ftcluster-test-{secrets.token_hex(4)}"
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a control group: {error}")
    try:
        yield folder
    finally:
        for group, _, _ in os.walk(folder, topdown=False):
            wait_for(lambda group=group: _removed(group), f"{group} to be empty")


def _removed(group):
    return subprocess.run(["rmdir", group], capture_output=True).returncode == 0


@contextmanager
def version_1_limits(cores, memory):
    """Limits that the kernel enforces, in groups below the test's own."""
    cpu, ram = cgroups.folders("cpu")[-1:], cgroups.folders("memory")[-1:]
    if not (cpu and ram and (ram[0] / "memory.limit_in_bytes").exists()):
        yield None
        return
    with child_group(cpu[0]) as cpu, child_group(ram[0]) as ram:
        period = int((cpu / "cpu.cfs_period_us").read_text())
        (cpu / "cpu.cfs_quota_us").write_text(str(int(cores * period)))
        (ram / "memory.limit_in_bytes").write_text(str(memory))
        yield script(f"echo $$ > {cpu}/cgroup.procs; echo $$ > {ram}/cgroup.procs")


def version_2_limits(folder, cores, memory):
    """Limits that only the files tell of, since a kernel gives a controller to one version."""
    (folder / "pod").mkdir(parents=True)
    (folder / "pod/cpu.max").write_text(f"{int(cores * 100_000)} 100000\n")
    (folder / "pod/memory.max").write_text(f"{memory}\n")
    (folder / "cgroup").write_text("0::/pod\n")
    (folder / "mountinfo").write_text(f"30 22 0:26 / {folder} ro - cgroup2 cgroup rw\n")
    binds = "\n".join(f"mount --bind {folder}/{x} /proc/$$/{x}" for x in ("cgroup", "mountinfo"))
    return script(binds)
