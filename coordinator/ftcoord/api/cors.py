"""Calls from the pages of `cors_origins`."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ftcoord.api.refusals import Refusals
from ftcoord.api.statuses import InvalidField
from ftcoord.service import Service


class Cors(CORSMiddleware):
    """It stands before the gate, because a preflight carries no key."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        super().__init__(
            app,
            allow_origins=service.config.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["retry-after"],
        )
        self._refusals = Refusals(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_preflight = scope["method"] == "OPTIONS" and "access-control-request-method" in headers
        if is_preflight and "origin" in headers and not self.is_allowed_origin(headers["origin"]):
            error = InvalidField("origin", "is not in cors_origins")
            self._refusals.note(error, scope["state"]["connection"].peer, "a preflight")
        await super().__call__(scope, receive, send)
