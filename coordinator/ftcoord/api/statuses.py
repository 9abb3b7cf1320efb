"""The one table from a RequestError to each protocol's status."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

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

    def __init__(self, field: str, problem: str, max_context: int) -> None:
        super().__init__(field, problem)
        self.max_context = max_context

    def __str__(self) -> str:
        limit = f"This model's maximum context length is {self.max_context} tokens"
        return f"{limit}, output included, but {super().__str__()}"


class TooLarge(errors.ResourceExhausted):
    """Unlike a full queue, this is not worth another try."""


class Unauthenticated(RequestError):
    pass


class NoSuchRoute(RequestError):
    pass


class WrongMethod(RequestError):
    pass


class Status(NamedTuple):
    grpc: grpc.StatusCode
    http: int
    openai_type: str
    openai_code: str | None = None


_Code = grpc.StatusCode
_INVALID = "invalid_request_error"
_STATUSES: dict[type, Status] = {
    errors.InvalidArgument: Status(_Code.INVALID_ARGUMENT, 400, _INVALID),
    ContextExceeded: Status(_Code.INVALID_ARGUMENT, 400, _INVALID, "context_length_exceeded"),
    Unauthenticated: Status(_Code.UNAUTHENTICATED, 401, _INVALID, "invalid_api_key"),
    errors.NotFound: Status(_Code.NOT_FOUND, 404, _INVALID, "model_not_found"),
    NoSuchRoute: Status(_Code.UNIMPLEMENTED, 404, _INVALID, "unknown_url"),
    WrongMethod: Status(_Code.UNIMPLEMENTED, 405, _INVALID),
    errors.FailedPrecondition: Status(_Code.FAILED_PRECONDITION, 409, _INVALID),
    TooLarge: Status(_Code.RESOURCE_EXHAUSTED, 413, _INVALID),
    errors.ResourceExhausted: Status(_Code.RESOURCE_EXHAUSTED, 429, "rate_limit_error"),
    errors.Unavailable: Status(_Code.UNAVAILABLE, 503, "server_error"),
    RequestError: Status(_Code.INTERNAL, 500, "server_error"),
}


def status_of(error: RequestError) -> Status:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def message_of(error: RequestError) -> str:
    """The error's text, made fit to send: it may quote whatever the client wrote."""
    return str(error).encode(errors="backslashreplace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")


@asynccontextmanager
async def aborting(context: grpc.aio.ServicerContext[Any, Any]) -> AsyncIterator[None]:
    """End a gRPC call with the status of any RequestError."""
    try:
        yield
    except RequestError as error:
        await context.abort(status_of(error).grpc, message_of(error))
