"""Why a request is refused or fails. Each API maps these to its own protocol, in one place."""


class RequestError(Exception):
    accepted = False  # true if it ended a request that had started, so that it is no refusal
    request_id = ""


class InvalidArgument(RequestError):
    """The message names the field and its limit."""


class NotFound(RequestError):
    """An unknown model or worker."""


class FailedPrecondition(RequestError):
    """The cluster is not in a state to do this."""


class ResourceExhausted(RequestError):
    """A full queue, an oversized message, or a request that outgrew the KV cache."""


class TooManyCalls(ResourceExhausted):
    """A port has no room for another call."""


class OutOfMemory(ResourceExhausted):
    """All calls together hold too much, and this one held the most."""


class TimedOut(RequestError):
    """The client was too slow to send or to read."""


class Unavailable(RequestError):
    """The message says what is missing. Trying again later may work."""


class Internal(RequestError):
    """The request itself keeps crashing a stage."""
