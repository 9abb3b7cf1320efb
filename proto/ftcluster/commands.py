"""What the commands share: `--version`, and how a daemon ends."""

import logging
import os
import sys
from typing import Annotated, NoReturn

import typer

from ftcluster import __version__
from ftcluster.errors import exit_on_user_error


def _show_version(context: typer.Context, wanted: bool) -> None:
    if wanted:
        print(context.info_name, __version__)
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
]


def run_command(app: typer.Typer, program: str) -> NoReturn:
    """Run a command line. A user's mistake is one line and exit status 2."""
    try:
        with exit_on_user_error(program):
            app(prog_name=program)
    except SystemExit as stop:
        exit_now(int(stop.code or 0))
    except Exception:
        logging.getLogger(program).exception("crashed")
    exit_now(1)


def exit_now(status: int) -> NoReturn:
    """Exit without waiting for threads, which may be inside a download, kernel or collective."""
    sys.stdout.flush()
    os._exit(status)
