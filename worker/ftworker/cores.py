"""A worker's share of its host's cores, under a container's quota and among a launcher's ranks."""

import math
import os
import re
from typing import NamedTuple

from ftcluster import cgroups, linux


class Rank(NamedTuple):
    """A worker's place among those that a launcher started on this host."""

    number: int
    size: int  # how many they are, or 0 if the launcher does not say
    cpus: int  # how many the ranks have between them


class Share(NamedTuple):
    threads: int
    cores: list[int] | None  # to pin them to, if this worker has those alone
    duty: float  # the part of the time in which its quota lets them all run


def local_rank() -> Rank | None:
    cpus = cgroups.cpuset_size() or os.cpu_count() or 1
    if (index := _number("LOCAL_RANK")) is not None:  # from ftcoord or torchrun, as its parent
        return Rank(index, _number("LOCAL_WORLD_SIZE") or 0, linux.cpus_of_parent())
    if (index := _number("OMPI_COMM_WORLD_LOCAL_RANK")) is not None:
        return Rank(index, _number("OMPI_COMM_WORLD_LOCAL_SIZE") or 0, cpus)
    if (index := _number("MPI_LOCALRANKID")) is not None:
        return Rank(index, _number("MPI_LOCALNRANKS") or 0, cpus)
    if (index := _number("SLURM_LOCALID")) is not None:
        return Rank(index, _slurm_tasks(), min(cpus, _number("SLURM_CPUS_ON_NODE") or cpus))
    return None


def share_of_cores(threads: int | None) -> Share:
    cores = linux.usable_cores()
    room, alone = len(cores), False
    quota = cgroups.cpu_quota() or math.inf
    if rank := local_rank():
        # A launcher may bind a rank to a part of the CPUs: to its own, or to a socket's.
        parts = max(1, round(rank.cpus / len(os.sched_getaffinity(0))))
        sharers = max(1, math.ceil(rank.size / parts))
        if parts == 1 and rank.number < rank.size <= len(cores):
            first, end = (i * len(cores) // sharers for i in (rank.number, rank.number + 1))
            cores = cores[first:end]
            room, alone = len(cores), True
        else:
            room, alone = max(1, len(cores) // sharers), parts > 1 and sharers == 1
        quota /= max(1, rank.size)

    # A thread that the quota stops holds up all the others, so a fraction of a core gets none.
    threads = threads or max(1, int(min(room, quota)))
    pinned = alone and threads == room and threads <= quota
    return Share(threads, cores if pinned else None, min(1, quota / min(threads, room)))


def _slurm_tasks() -> int:
    """How many run on this node. A step lists them for every node, as in `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    return counts[node] if node < len(counts) else _number("SLURM_NTASKS_PER_NODE") or 0


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None
