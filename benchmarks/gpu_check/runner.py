"""Runs each part in a process of its own, so that a crash or a hang hides nothing else."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.table import Line, Outcome, Verdict

_LOG_TAIL = 6000  # characters of each log, from a part that failed
_STACK_DUMP_S = 3


class Part(NamedTuple):
    name: str
    function: str  # as module:name. It takes a Fleet and a folder, and yields Lines.
    alone: bool = False  # it depends on timing, so it needs the card to itself


class Runner:
    """`gpu` is None for the CPU."""

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        self.interrupted = False

    def interrupt(self, *_: object) -> None:
        """End the parts that run, keeping what they have found, and start no others."""
        self.interrupted = True

    def run_all(self, parts: Sequence[Part], limit_s: float, jobs: int) -> Iterator[Outcome]:
        """In the order in which they end. Those that run alone come last."""

        def run(part: Part) -> Outcome | None:
            return None if self.interrupted else self.run(part, limit_s)

        with ThreadPoolExecutor(jobs) as pool:
            together = [pool.submit(run, part) for part in parts if not part.alone]
            yield from filter(None, (future.result() for future in as_completed(together)))
        yield from filter(None, (run(part) for part in parts if part.alone))

    def run(self, part: Part, limit_s: float) -> Outcome:
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="gpu_check-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (results := folder / "lines.jsonl").touch()
            trouble = self._supervise(part, folder, results, limit_s)
            *whole, _ = results.read_text().split("\n")
            lines = [Line(*json.loads(text)) for text in whole]
            if trouble or not lines:
                lines.append(Line("The part", trouble or "it checked nothing", Verdict.FAILED))
            outcome = Outcome(part.name, lines, time.monotonic() - began, {})
            for log in sorted(folder.glob("*.log")) if outcome.failed else ():
                outcome.logs[log.stem] = log.read_text(errors="replace")[-_LOG_TAIL:]
        return outcome

    def _supervise(self, part: Part, folder: Path, results: Path, limit_s: float) -> str:
        """What went wrong with the process, if anything. Its daemons end with it."""
        command = [sys.executable, "-m", "benchmarks.gpu_check.part", part.function]
        with (folder / "output.log").open("wb") as output:
            process = subprocess.Popen(
                [*command, json.dumps(self._gpu), results],
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + limit_s
            while process.poll() is None:
                if self.interrupted or time.monotonic() >= deadline:
                    process.terminate()  # at which it prints where it is
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_STACK_DUMP_S)
                    late = f"cut short after {limit_s:g} s: it hangs, or needs a higher --limit-s"
                    return "interrupted" if self.interrupted else late
                time.sleep(0.05)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if process.returncode < 0:
            return f"it crashed: {signal.strsignal(-process.returncode)}"
        return f"it exited with status {process.returncode}" if process.returncode else ""
