"""The one table from a RequestError to each protocol's status."""

import re
from typing import NamedTuple

import grpc

from ftcoord import errors
from ftcoord.errors import RequestError

# gRPC sends an error's text as metadata, which clients refuse past 8 KiB once percent-encoded.
_MAX_MESSAGE_BYTES = 2000


class InvalidField(errors.InvalidArgument):
    """Keeps the field apart from its problem, since each protocol has its own name for it."""

    def __init__(self, field: str, problem: str) -> None:
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field} {self.problem}"

    @property
    def param(self) -> str | None:
        """The field, if it is a plain path such as messages[0].role. Clients can coin any."""
        return self.field if re.fullmatch(r"[\w.\[\]]{1,200}", self.field) else None


class ContextExceeded(InvalidField):
    """Frameworks know this error by its code and its first words, and shorten the prompt."""

    def __init__(
        self, field: str, problem: str, max_context: int, tokens: int | None = None
    ) -> None:
        super().__init__(field, problem)
        self.tokens = tokens  # in the prompt, if they were counted
        self.max_context = max_context

    def __str__(self) -> str:
        limit = f"This model's maximum context length is {self.max_context} tokens"
        return f"{limit}, output included, but {super().__str__()}"


class TooLarge(errors.ResourceExhausted):
    """Unlike a full queue, this is not worth another try."""


class TooManyConnections(errors.ResourceExhausted):
    pass


class Unauthenticated(RequestError):
    pass


class NoSuchRoute(RequestError):
    pass


class WrongMethod(RequestError):
    pass


class Status(NamedTuple):
    reason: str  # in the metrics and the log
    grpc: grpc.StatusCode
    http: int
    openai_code: str | None = None

    @property
    def quotes_client(self) -> bool:
        """Whether the message may repeat what the client wrote, which no log may."""
        return self.http in (400, 404, 405, 409)


_Code = grpc.StatusCode
_STATUSES: dict[type, Status] = {
    errors.InvalidArgument: Status("invalid", _Code.INVALID_ARGUMENT, 400),
    ContextExceeded: Status("context", _Code.INVALID_ARGUMENT, 400, "context_length_exceeded"),
    Unauthenticated: Status("unauthenticated", _Code.UNAUTHENTICATED, 401, "invalid_api_key"),
    errors.NotFound: Status("not_found", _Code.NOT_FOUND, 404, "model_not_found"),
    NoSuchRoute: Status("no_route", _Code.UNIMPLEMENTED, 404, "unknown_url"),
    WrongMethod: Status("no_route", _Code.UNIMPLEMENTED, 405),
    errors.TimedOut: Status("timeout", _Code.DEADLINE_EXCEEDED, 408),
    errors.FailedPrecondition: Status("precondition", _Code.FAILED_PRECONDITION, 409),
    TooLarge: Status("too_large", _Code.RESOURCE_EXHAUSTED, 413),
    errors.ResourceExhausted: Status("queue", _Code.RESOURCE_EXHAUSTED, 429),
    errors.TooManyCalls: Status("calls", _Code.RESOURCE_EXHAUSTED, 429),
    TooManyConnections: Status("connections", _Code.RESOURCE_EXHAUSTED, 429),
    errors.OutOfMemory: Status("memory", _Code.RESOURCE_EXHAUSTED, 429),
    errors.Unavailable: Status("unavailable", _Code.UNAVAILABLE, 503),
    RequestError: Status("internal", _Code.INTERNAL, 500),
}
REFUSAL_REASONS = sorted({status.reason for status in _STATUSES.values()} - {"internal"})


def status_of(error: RequestError) -> Status:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def message_of(error: RequestError) -> str:
    """The error's text, made fit to send: it may quote whatever the client wrote."""
    return str(error).encode(errors="backslashreplace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
