"""The daemons' logs: one record a line on standard error, as text or as JSON.

Pass `extra={"request_id": ...}` to tie a record to a request.
"""

import json
import logging
import os
from collections.abc import Collection
from datetime import UTC, datetime

from ftcluster.errors import UserError

_LEVELS = ("debug", "info", "warning", "error")


def setup_logging(program: str) -> None:
    formatters = {"text": _TextFormatter, "json": _JsonFormatter}
    handler = logging.StreamHandler()
    handler.setFormatter(formatters[_choice("FT_LOG_FORMAT", formatters, "text")](program))
    # Libraries stay at warnings: below that they log every HTTP call, and some log its headers.
    level = logging.getLevelNamesMapping()[_choice("FT_LOG_LEVEL", _LEVELS, "info").upper()]
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("ftcluster", "ftcoord", "ftworker", "ftops", program):
        logging.getLogger(package).setLevel(level)


def _choice(variable: str, choices: Collection[str], default: str) -> str:
    value = os.environ.get(variable, "").lower() or default
    if value not in choices:
        raise UserError(f"{variable} is {value!r}: set it to one of {', '.join(choices)}")
    return value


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
