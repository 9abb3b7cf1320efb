"""Reading JSON that a client wrote."""

import json
from typing import Any

from ftcoord.api.limits import MAX_JSON_VALUES
from ftcoord.api.statuses import InvalidField, TooLarge


def parse_json(data: bytes | str, what: str = "the body") -> dict[str, Any]:
    """Parse a JSON object. Errors call it `what`."""
    try:
        text = data.decode() if isinstance(data, bytes) else data
        if sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
            raise TooLarge(f"{what} holds more than {MAX_JSON_VALUES} JSON values")
        value = json.loads(text)
    except RecursionError:
        raise InvalidField(what, "is nested too deeply") from None
    except ValueError as error:
        raise InvalidField(what, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidField(what, "must be a JSON object")
    return value
