"""Reading JSON that a client wrote."""

import json
from typing import Any

from ftcoord.api.limits import MAX_JSON_MARKS
from ftcoord.api.statuses import InvalidField, TooLarge


def parse_json(data: bytes | str, what: str = "the body") -> dict[str, Any]:
    """Parse a JSON object. Errors call it `what`."""
    try:
        text = data.decode() if isinstance(data, bytes) else data
        for marks, most in MAX_JSON_MARKS.items():
            if sum(map(text.count, marks)) > most:
                raise TooLarge(f"{what} holds more than {most} of the characters {marks!r}")
        # Floats can be slow to read. Inside a Python function, other threads get their turn.
        value = json.loads(text, parse_float=lambda digits: float(digits))
    except RecursionError:
        raise InvalidField(what, "is nested too deeply") from None
    except ValueError as error:
        raise InvalidField(what, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidField(what, "must be a JSON object")
    return value
