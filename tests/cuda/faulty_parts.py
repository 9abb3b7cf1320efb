"""Parts of `gpu_check` that go wrong in each way. They import no torch, and so start quickly."""

import os
import resource
import signal
import subprocess

from benchmarks.gpu_check.table import Line, checked
from ftcluster.errors import UserError


def passes(fleet, folder):
    yield checked("A check", "right", True)


def crashes(fleet, folder):
    yield from passes(fleet, folder)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def raises(fleet, folder):
    raise KeyError("lost")


def checks_nothing(fleet, folder):
    return []


def finds_no_gpu(fleet, folder):
    raise UserError(f"there is no GPU {fleet.gpu}")


def hangs_until_interrupted(fleet, folder):
    child = subprocess.Popen(["sleep", "600"])
    yield Line("A daemon", f"pid {child.pid}")
    os.kill(os.getppid(), signal.SIGINT)
    child.wait()
