"""ftworker, whose compiling of a grammar lasts for as long as the file $HOLD is there."""

import os
import time
from pathlib import Path

from ftcluster.matching import Vocabulary
from ftworker import cli

hold, matcher = Path(os.environ["HOLD"]), Vocabulary.matcher


def held(*arguments):
    if hold.exists():
        hold.write_text("compiling")
    while hold.exists():
        time.sleep(0.01)
    return matcher(*arguments)


Vocabulary.matcher = held
cli.main()
