"""The daemons' logs: one record a line on standard error, as text or as JSON.

Pass `extra={"request_id": ...}` to tie a record to a request, and `extra={"unlimited": True}`
for one that must never be left out as a repeat.
"""

import json
import logging
import os
import threading
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from datetime import UTC, datetime

from ftcluster.errors import UserError

_LEVELS = ("debug", "info", "warning", "error")
_BURST, _PERIOD_S = 40, 10.0


def setup_logging(program: str) -> None:
    formatters = {"text": _TextFormatter, "json": _JsonFormatter}
    handler = RateLimitedHandler()
    handler.setFormatter(formatters[_choice("FT_LOG_FORMAT", formatters, "text")](program))
    # Libraries stay at warnings: below that they log every HTTP call, and some log its headers.
    level = logging.getLevelNamesMapping()[_choice("FT_LOG_LEVEL", _LEVELS, "info").upper()]
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # its core writes past our format
    for package in ("ftcluster", "ftcoord", "ftworker", "ftops", program):
        logging.getLogger(package).setLevel(level)


def _choice(variable: str, choices: Collection[str], default: str) -> str:
    value = os.environ.get(variable, "").lower() or default
    if value not in choices:
        raise UserError(f"{variable} is {value!r}: set it to one of {', '.join(choices)}")
    return value


@dataclass
class _Repeats:
    count: int
    last: logging.LogRecord


class RateLimitedHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes a few records of each kind in a period, and then says how many more there were.

    Records are of a kind if one statement logged them from one template.
    """

    def __init__(self, burst: int = _BURST, period_s: float = _PERIOD_S) -> None:
        super().__init__()
        self._burst, self._period_s = burst, period_s
        self._kinds: dict[Hashable, _Repeats] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "unlimited", False) or self._count(record) <= self._burst:
            super().emit(record)

    def close(self) -> None:
        self._end_period()
        super().close()

    def _count(self, record: logging.LogRecord) -> int:
        if not self._kinds:
            timer = threading.Timer(self._period_s, self._end_period)
            timer.daemon = True
            timer.start()
        kind = (record.pathname, record.lineno, str(record.msg) if record.args else "")
        repeats = self._kinds.setdefault(kind, _Repeats(0, record))
        repeats.count += 1
        repeats.last = record
        return repeats.count

    def _end_period(self) -> None:
        self.acquire()
        try:
            kinds, self._kinds = self._kinds, {}
            for repeats in kinds.values():
                if (left_out := repeats.count - self._burst) > 0:
                    last = repeats.last
                    text = f"left out {left_out} more records like this: {last.getMessage()}"
                    fields = {"msg": text, "levelno": last.levelno, "levelname": last.levelname}
                    super().emit(logging.makeLogRecord(fields))
        finally:
            self.release()


class _Formatter(logging.Formatter):
    def __init__(self, program: str) -> None:
        super().__init__()
        self._program = program

    def fields(self, record: logging.LogRecord) -> dict[str, str]:
        time = datetime.fromtimestamp(record.created, UTC)
        fields = {
            "time": time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "program": self._program,
            "message": super().format(record),  # with the traceback, if there is one
        }
        if request_id := getattr(record, "request_id", None):
            fields["request_id"] = str(request_id)
        return fields


class _JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.fields(record))


class _TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        line = "{time} {level:<7} {program}: {message}".format_map(fields)
        if "request_id" in fields:
            line += f" request_id={fields['request_id']}"
        # Clients choose some of this text. It must not forge a line or steer a terminal.
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
