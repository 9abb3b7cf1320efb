"""Each refused call, on either port, is counted and logged here."""

import logging

from ftcluster.network import Address
from ftcoord.api.statuses import InvalidField, status_of
from ftcoord.errors import Internal, RequestError
from ftcoord.service import Service

log = logging.getLogger(__name__)


class Refusals:
    def __init__(self, service: Service) -> None:
        self._counts = service.refusals

    def note(self, error: RequestError, peer: Address, route: str = "") -> None:
        """`route` is one that this server has: any other is the client's own text."""
        if error.accepted or isinstance(error, Internal):
            return
        status = status_of(error)
        self._counts[status.reason] += 1
        if isinstance(error, InvalidField):
            detail = error.param
        else:
            detail = None if status.quotes_client else str(error)
        log.info(
            # The reason is part of the template, so that a flood of one does not hide another.
            f"refused %s from %s ({status.reason})%s",
            route or "a call",
            peer.host,
            f": {detail}" if detail else "",
            extra={"request_id": error.request_id},
        )
