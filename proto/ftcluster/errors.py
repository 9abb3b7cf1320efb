"""Errors that are meant for a person. Each message names the cause and, if it can, the cure."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in a command line, a config or a checkpoint."""


@contextmanager
def exit_on_user_error(program: str) -> Iterator[None]:
    """Turn a UserError into one line on standard error and exit status 2."""
    try:
        yield
    except UserError as error:
        print(f"{program}: error: {' '.join(str(error).split())}", file=sys.stderr)
        raise SystemExit(2) from None
