"""The calls and files that only Linux has."""

import ctypes
import os
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from ftcluster import cgroups

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def die_with_parent(parent: int) -> None:
    """Have the kernel kill this process when its parent ends, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def return_freed_memory() -> None:
    """Hand back to the system what loading left free inside glibc's heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def reuse_large_buffers() -> None:
    """Raise glibc's thresholds to the most that it would raise them to by itself.

    Below that, it returns each large message's or tensor's memory to the system, and faulting it
    back in costs as much as a whole transfer.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def raise_file_limit(wanted: int) -> int:
    """Raise the soft limit on open files towards `wanted`, and return what it then is."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(wanted, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def shut_down_connection(port: int, peer_host: str, peer_port: int) -> None:
    """End a TCP connection that a library in this process has accepted on `port`."""
    for found in psutil.Process().net_connections("tcp"):
        if not found.raddr or (found.laddr[1], found.raddr[1]) != (port, peer_port):
            continue
        # A copy is checked and used, because the number could pass to another connection.
        with suppress(OSError), socket.fromfd(found.fd, found.family, found.type) as copy:
            host, its_port = copy.getpeername()[:2]
            if (host.removeprefix("::ffff:"), its_port) == (peer_host, peer_port):
                copy.shutdown(socket.SHUT_RDWR)


def machine_id() -> str:
    """The same for all processes that share this kernel's memory, containers included."""
    return _read("/proc/sys/kernel/random/boot_id") or socket.gethostname()


def has_nvidia_card() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def processor_name() -> str:
    lines = _read("/proc/cpuinfo").partition("\n\n")[0].splitlines()
    return " ".join(
        x.partition(":")[2].strip() for x in lines if x.startswith(("model", "CPU part"))
    )


def usable_cores() -> list[int]:
    """One CPU of each physical core that this process may use: siblings share the vector units."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), cpu)
    return list(cores.values())


def usable_threads() -> int:
    """One for each of those cores, as far as its quota of time goes."""
    cores = len(usable_cores())
    return max(1, int(min(cores, cgroups.cpu_quota() or cores)))


def cpus_of_parent() -> int:
    """How many CPUs it may use. A parent outside this container counts as this process."""
    return len(os.sched_getaffinity(os.getppid()))


def memory_pools() -> dict[str, int]:
    """What is free in each pool that this process draws on, from the host's to the smallest.

    A pool has the same name for all that draw on it, in any container.
    """
    host, own = psutil.virtual_memory(), psutil.Process().memory_info().rss
    pools, size = {machine_id(): host.available}, host.total
    for group, limit, used in cgroups.memory_limits():
        if limit < size:
            pools[f"{machine_id()}/{group}"] = max(0, limit - max(used, own))
            size = limit
    return pools


def available_memory() -> int:
    return min(memory_pools().values())


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
