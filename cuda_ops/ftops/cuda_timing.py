"""Times kernels on a GPU for `ftops.tuning`, and keeps its choices from one start to the next."""

import hashlib
import json
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_SWEEP_BYTES = 256 << 20  # more than any card's L2 cache
_RUNS = 5
_ENOUGH_S = 0.005  # of runs, after which one more would tell nothing new


class GpuStopwatch:
    """Before each run it reads a large buffer.

    That empties the L2 cache, as the other layers of a step do. It also keeps the card busy while
    Python queues the run, so that the time is the card's alone, as it is in a graph. One reading
    takes an H100 less than 0.1 ms, so a run of many launches needs several.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def is_usable(self) -> bool:
        return not torch.cuda.is_current_stream_capturing()

    def seconds(self, run: Callable[[], object]) -> float:
        """The best run counts, because other work on the card only ever adds time."""
        run()  # loads the kernels
        times: list[float] = []
        sweeps = 1
        while len(times) < _RUNS and sum(times) < _ENOUGH_S:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(sweeps):
                self._sweep.sum()
            start.record()
            run()
            end.record()
            if start.query():  # the card has begun, so it may have had to wait for Python
                sweeps *= 2
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000)
        return min(times)

    @cached_property
    def _sweep(self) -> Tensor:
        return torch.zeros(_SWEEP_BYTES // 4, device=self._device)


class ChoiceFile:
    """The choices for one card and build. Losing them costs only the time to make them again."""

    def __init__(self, cache_dir: Path, identity: dict[str, str]) -> None:
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        self.path, self._identity = cache_dir / "tuning" / f"{digest[:16]}.json", identity

    def read(self) -> dict[str, str]:
        try:
            return {
                key: str(name)
                for key, name in json.loads(self.path.read_bytes())["choices"].items()
            }
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            log.warning("%s cannot be read, so the kernels are timed again: %r", self.path, error)
            return {}

    def write(self, choices: dict[str, str]) -> None:
        """Whole or not at all, since other workers on this host may be reading."""
        partial = self.path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps({**self._identity, "choices": choices}, indent=1))
            partial.replace(self.path)
        except OSError as error:
            log.warning(
                "the kernels will be timed again at the next start, because the choices cannot be "
                "kept (%s): give the worker a --cache-dir that it can write to",
                error,
            )
            with suppress(OSError):
                partial.unlink()
