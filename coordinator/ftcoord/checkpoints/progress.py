"""Shows a download: as a bar on a terminal, as lines in a log, and in the status."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

import rich.progress
from huggingface_hub.utils.tqdm import tqdm
from rich.console import Console

from ftcluster.sizes import format_bytes

log = logging.getLogger(__name__)

_REPORT_PERIOD_S = 0.5
_LOG_PERIOD_S = 10


class Progress:
    def __init__(self, title: str, total: int, report: Callable[[str], None]) -> None:
        self._title, self._total, self._report = title, total, report
        self._done = 0
        self._next_report = self._next_log = 0.0
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.DownloadColumn(binary_units=True),
            rich.progress.TransferSpeedColumn(),
            rich.progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            disable=not sys.stderr.isatty(),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(title, total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        self.advance(0)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if not self._bar.disable:  # stopping a disabled bar prints an empty line
            self._bar.stop()
        if not failure:
            log.info("%s: done", self._title)

    def advance(self, size: int) -> None:
        self._done += size
        self._bar.advance(self._task, size)
        if (now := time.monotonic()) < self._next_report:
            return
        self._next_report = now + _REPORT_PERIOD_S
        line = f"{self._title}: {format_bytes(self._done)} of {format_bytes(self._total)}"
        self._report(line)
        if self._bar.disable and now >= self._next_log:
            self._next_log = now + _LOG_PERIOD_S
            log.info(line)


def counter(advance: Callable[[int], None]) -> type[tqdm]:
    """A progress bar for the hub's client that draws nothing, and passes the byte counts on."""

    class Counter(tqdm):
        # tqdm's own lock comes from multiprocessing, and making it fixes the start method.
        _lock = threading.RLock()

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, _: float | None = 1) -> None:
            """Without this, a Xet download would count its bytes twice, on a second bar."""

    return Counter
