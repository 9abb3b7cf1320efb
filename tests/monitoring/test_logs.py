"""A record is one line, whatever text it holds."""

import json
import os
import subprocess
import sys
from collections import Counter

from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster

HOSTILE = "a\nforged line\r\x1b[2J\u2028\u202e café"

PROGRAM = f"""
import logging
from ftcluster.errors import exit_on_user_error
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cluster import Cluster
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


FLOOD = """
import logging
from ftcluster.logs import setup_logging

setup_logging("ftcoord")
log = logging.getLogger("ftcoord.service")
for number in range(1000):
    log.warning("refused call %d", number)
    logging.getLogger("asyncio").error(f"a library's complaint {number}")
    log.info("served request %d", number, extra={"unlimited": True})
log.warning("something else")
"""


def run(program=PROGRAM, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FT_LOG_")} | variables
    command = [sys.executable, "-c", program]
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


def test_repeats_are_left_out_and_counted_but_no_requests_record_is():
    messages = [line.partition("ftcoord: ")[2] for line in run(FLOOD).stderr.splitlines()]
    starts = Counter(" ".join(message.split()[:2]) for message in messages)
    assert (starts["refused call"], starts["a library's"]) == (40, 40)
    assert starts["served request"] == 1000
    assert messages[-3:] == [
        "something else",
        "left out 960 more records like this: refused call 999",
        "left out 960 more records like this: a library's complaint 999",
    ]


def test_an_unknown_level_is_refused_with_the_choices():
    result = run(FT_LOG_LEVEL="loud")
    assert result.returncode == 2
    assert "FT_LOG_LEVEL is 'loud': set it to one of debug, info, warning, error" in result.stderr


def test_a_workers_log_stays_json_when_its_coordinator_stops(tmp_path):
    model = tiny_checkpoint("llama", tmp_path / "model")
    with Cluster(tmp_path, model, workers=1, env={"FT_LOG_FORMAT": "json"}) as cluster:
        cluster.coordinator.terminate()
        cluster.coordinator.wait()
        cluster.restart_coordinator()
        lines = cluster.workers["w0"].log.splitlines()
    assert {json.loads(line)["program"] for line in lines} == {"ftworker"}
