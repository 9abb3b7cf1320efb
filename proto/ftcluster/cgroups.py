"""The limits that control groups, of version 1 or 2, put on this process."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

_SELF = Path("/proc/self")
# A line of mountinfo: the root within the hierarchy, the mount point, the type and its options.
_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", re.MULTILINE)


class MemoryLimit(NamedTuple):
    group: int  # its folder's inode, which is the same in every namespace
    limit: int
    used: int  # by all its processes, less the page cache, which gives way


def memory_limits(process: Path = _SELF) -> Iterator[MemoryLimit]:
    """Those of its group and of the groups above, from the outermost in."""
    for folder in folders("memory", process):
        stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        # Beyond memory.high a process lives, but crawls.
        limits = [_read(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
        limits.append(stat.get("hierarchical_memory_limit", ""))  # version 1's, of hidden groups
        kinds = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
        used = sum(int(stat.get(kind, 0)) for kind in kinds)
        if numbers := [int(text) for text in limits if text.isdecimal()]:
            yield MemoryLimit(folder.stat().st_ino, min(numbers), used)


def cpu_quota(process: Path = _SELF) -> float | None:
    """How many cores' worth of time it may take."""
    quotas = []
    for folder in folders("cpu", process):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdecimal():  # not "max" or -1
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def cpuset_size(process: Path = _SELF) -> int | None:
    """How many CPUs its group has. Its own affinity may be narrower."""
    for folder in reversed(folders("cpuset", process)):
        cpus = _read(folder / "cpuset.cpus.effective") or _read(folder / "cpuset.effective_cpus")
        if cpus:
            spans = [span.split("-") for span in cpus.split(",")]  # as in 0-7,16
            return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    return None


def folders(controller: str, process: Path = _SELF) -> list[Path]:
    """Those of the groups that it is in and can see, from the outermost in."""
    # By controller, or by "" for version 2, which has all that version 1 lacks.
    groups: dict[str, PurePath] = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePath(path))
    is_v1 = controller in groups
    group = groups.get(controller if is_v1 else "")

    # A later mount may cover an earlier one. A container's often has its own group as the root.
    for root, mount_point, kind, options in reversed(_MOUNT.findall(_read(process / "mountinfo"))):
        wanted = controller in options.split(",") if is_v1 else kind == "cgroup2"
        if wanted and group and group.is_relative_to(root):
            parts = group.relative_to(root).parts
            return [Path(mount_point, *parts[:depth]) for depth in range(len(parts) + 1)]
    return []


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
