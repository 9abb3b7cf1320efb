"""The calls and files that only Linux has."""

import ctypes
import math
import os
import resource
import signal
import socket
from contextlib import suppress
from pathlib import Path

import psutil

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
    return _read("/proc/sys/kernel/random/boot_id")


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


def is_bound_to_cores() -> bool:
    """Whether a launcher has confined this process to some of the machine's cores."""
    return len(os.sched_getaffinity(0)) < (os.cpu_count() or 1)


def cpu_quota() -> int | None:
    """How many cores' worth of time the control group allows."""
    quotas = [text.split() for text in _limits("cpu.max")]
    return min((math.ceil(int(quota) / int(period)) for quota, period in quotas), default=None)


def available_memory() -> int:
    used = psutil.Process().memory_info().rss
    allowed = [int(text) - used for text in _limits("memory.max")]
    return min([psutil.virtual_memory().available, *allowed])


def _limits(name: str) -> list[str]:
    """A limit of this process's control group (version 2), and of each group above it."""
    group = Path("/", _read("/proc/self/cgroup").rpartition("0::")[2])
    values = [_read(f"/sys/fs/cgroup{folder}/{name}") for folder in (group, *group.parents)]
    return [value for value in values if value and not value.startswith("max")]


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
