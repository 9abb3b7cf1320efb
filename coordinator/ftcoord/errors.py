"""Why a request is refused or fails. Each API maps these to its own protocol, in one place."""


class RequestError(Exception):
    pass


class InvalidArgument(RequestError):
    """The message names the field and its limit."""


class NotFound(RequestError):
    """An unknown model or worker."""


class FailedPrecondition(RequestError):
    """The cluster is not in a state to do this."""


class ResourceExhausted(RequestError):
    """A full queue, an oversized message, or a request that outgrew the KV cache."""


class Unavailable(RequestError):
    """The message says what is missing. Trying again later may work."""


class Internal(RequestError):
    """The request itself keeps crashing a stage."""
