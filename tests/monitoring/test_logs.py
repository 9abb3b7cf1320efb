"""A record is one line, whatever text it holds."""

import json
import os
import subprocess
import sys

HOSTILE = "a\nforged line\r\x1b[2J\u2028\u202e café"

PROGRAM = f"""
import logging
from ftcluster.errors import exit_on_user_error
from ftcluster.logs import setup_logging

with exit_on_user_error("ftcoord"):
    setup_logging("ftcoord")
log = logging.getLogger("ftcoord.service")
log.debug("detail")
log.info("worker %s joined", {HOSTILE!r}, extra={{"request_id": {HOSTILE!r}}})
logging.getLogger("httpx").info("a library's chatter")
try:
    1 / 0
except ArithmeticError:
    log.exception("failed")
"""


def run(**variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FT_LOG_")} | variables
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_text_cannot_forge_a_line_or_steer_a_terminal():
    joined, failed = run().stderr.splitlines()
    escaped = r"a\nforged line\r\x1b[2J\u2028\u202e café"
    assert joined.endswith(f" info    ftcoord: worker {escaped} joined request_id={escaped}")
    assert failed.endswith(r"\nZeroDivisionError: division by zero")


def test_json_records_give_back_the_very_text():
    lines = run(FT_LOG_FORMAT="json", FT_LOG_LEVEL="DEBUG").stderr.splitlines()
    records = [json.loads(line) for line in lines]
    assert [record["level"] for record in records] == ["debug", "info", "error"]
    assert records[1]["message"] == f"worker {HOSTILE} joined"
    assert records[1]["request_id"] == HOSTILE
    assert "request_id" not in records[0]


def test_an_unknown_level_is_refused_with_the_choices():
    result = run(FT_LOG_LEVEL="loud")
    assert result.returncode == 2
    assert "FT_LOG_LEVEL is 'loud': set it to one of debug, info, warning, error" in result.stderr
