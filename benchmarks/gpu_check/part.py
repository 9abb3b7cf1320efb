"""The process of one part. Each line is saved as it comes, so a crash loses none."""

import faulthandler
import json
import pkgutil
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_check.fleet import Fleet
from benchmarks.gpu_check.table import Line, Verdict
from ftcluster.commands import exit_now
from ftcluster.errors import UserError


def lines_of(function: str, gpu: int | None, folder: Path) -> Iterator[Line]:
    fleet = Fleet(gpu, folder)
    try:
        yield from pkgutil.resolve_name(function)(fleet, folder)
    except UserError as error:
        yield Line("The part", str(error), Verdict.FAILED)
    except Exception as error:
        traceback.print_exc()
        yield Line("The part", f"{type(error).__name__}: {error}", Verdict.FAILED)
    finally:
        fleet.close()


def main(function: str, gpu: int | None, results: Path) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    with results.open("a") as file:
        for line in lines_of(function, gpu, results.parent):
            print(json.dumps(line), file=file, flush=True)
    exit_now(0)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3]))
