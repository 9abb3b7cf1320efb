"""Waits out a hub that is down, busy or out of reach."""

import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0


class HubDown(Exception):
    """A trouble that may pass. Unlike a UserError, it is a reason to start again."""


def wait_out(
    attempt: Callable[[], T], report: Callable[[str], None], most_attempts: float = math.inf
) -> T:
    """Repeat an attempt until the hub lets it through. What it fetched stays in the cache."""
    pause_s = _FIRST_PAUSE_S
    for count in itertools.count(1):
        try:
            result = attempt()
            break
        except HubDown as trouble:
            if count >= most_attempts:
                raise
            line = f"{trouble}; trying again in {pause_s:g} s"
        log.warning(line)
        report(line)
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
    return result
