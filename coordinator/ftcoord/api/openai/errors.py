"""An error, as OpenAI's APIs write it."""

from ftcoord.api.bodies import Json
from ftcoord.api.statuses import InvalidField, message_of, status_of
from ftcoord.errors import RequestError

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(error: RequestError) -> Json:
    status = status_of(error)
    return {
        "error": {
            "message": message_of(error),
            "type": _TYPES.get(status.http, "invalid_request_error"),
            "param": error.param if isinstance(error, InvalidField) else None,
            "code": status.openai_code,
        }
    }
