"""ftworker with faults that a test turns on and off, as files in the folder $FAULTS.

slow    layers take so many seconds     error   every layer raises, as a device would
hold    layers wait until it is gone    poison  a step with this file's token kills the process
fetch, load, warm-up                    the process is killed when it gets that far
hang-fetch, hang-load                   it gets that far, and then only its heartbeat goes on
feeble  from its start, it claims so little speed that its steps hold only a few dozen tokens
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


class Faults:
    """The test's side."""

    def __init__(self, cluster, name, *flags, armed=(), prefix=()):
        self.folder = cluster.folder / f"faults-{name}"
        self.folder.mkdir(exist_ok=True)
        self.clear()
        for fault in armed:
            self.arm(fault)
        program = (*prefix, sys.executable, __file__)
        cluster.start_worker(name, *flags, env={"FAULTS": str(self.folder)}, program=program)

    def arm(self, fault, content=""):
        (self.folder / fault).write_text(content)

    def clear(self):
        for path in self.folder.iterdir():
            path.unlink()


def before(owner, method, hook):
    original = getattr(owner, method)

    def wrapped(*arguments, **options):
        hook(*arguments)
        return original(*arguments, **options)

    setattr(owner, method, wrapped)


def main():
    from ftops.speed import Speed
    from ftworker import cli, device
    from ftworker.executor import Executor
    from ftworker.stage import Stage
    from ftworker.weights import WeightStore

    folder = Path(os.environ["FAULTS"])

    def die_if(fault):
        if (folder / fault).exists():
            os.kill(os.getpid(), signal.SIGKILL)

    def reach(phase):
        die_if(phase)
        while (folder / f"hang-{phase}").exists():
            time.sleep(0.01)

    def in_layer(*_):
        die_if("warm-up")
        while (folder / "hold").exists():
            time.sleep(0.01)
        with suppress(FileNotFoundError):
            time.sleep(float((folder / "slow").read_text() or 0.03))
        if (folder / "error").exists():
            raise RuntimeError("an illegal memory access was encountered")

    def in_step(_, step):
        poison = folder / "poison"
        if poison.exists() and any(int(poison.read_text()) in row.tokens for row in step.rows):
            die_if("poison")

    if (folder / "feeble").exists():
        device.measure = lambda *_: Speed(bytes_per_s=1e6, flops_per_s=1e6)
    before(Executor, "_progressed", in_layer)
    before(Stage, "execute", in_step)
    before(WeightStore, "fetch", lambda *_: reach("fetch"))
    before(WeightStore, "read", lambda *_: reach("load"))
    cli.main()


if __name__ == "__main__":
    main()
