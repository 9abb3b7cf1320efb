"""What every HTTP request passes through: the gate, the size limit, and the watch on its client."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from ftcluster.security import Gate
from ftcoord.api import dashboard
from ftcoord.api.limits import MAX_BODY_BYTES
from ftcoord.api.statuses import (
    InvalidField,
    NoSuchRoute,
    TooLarge,
    Unauthenticated,
    WrongMethod,
    message_of,
    status_of,
)
from ftcoord.api.tasks import run_all
from ftcoord.errors import Internal, RequestError

log = logging.getLogger(__name__)


class Edge:
    """The ASGI application. A route sees only whole, admitted requests, and may raise RequestError.

    It hands `send` on untouched, so it adds nothing to the cost of a streamed token.
    """

    def __init__(self, routes: Sequence[Route], gate: Gate) -> None:
        self._router = Router(routes, redirect_slashes=False)
        self._gate = gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            authorization = Headers(scope=scope).get("authorization")
            if refusal := self._gate.refusal(scope["path"], authorization):
                raise Unauthenticated(refusal)
            with suppress(ClientDisconnect):
                body = await _read_body(Request(scope, receive))
                await run_all([self._route(scope, body, send), _watch(receive)])
        except RequestError as error:
            await _error_response(error, scope["path"])(scope, receive, send)

    async def _route(self, scope: Scope, body: bytes, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        try:
            # With an app in the scope, the router raises its refusals instead of sending them.
            await self._router({**scope, "app": self}, receive, send)
        except HTTPException as error:
            kind = WrongMethod if error.status_code == 405 else NoSuchRoute
            raise kind(f"there is no route {scope['method']} {scope['path']}") from None
        except RequestError:
            raise
        except Exception:
            log.exception("failed to answer %r", scope["path"])
            raise Internal("the server failed to answer; its log says why") from None


async def _read_body(request: Request) -> bytes:
    refusal = TooLarge(f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise refusal
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise refusal
    return bytes(body)


async def _watch(receive: Receive) -> None:
    """After the body, the only message is that the exchange is over. That cancels the route."""
    await receive()
    raise ClientDisconnect


def openai_error(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    return {
        "error": {
            "message": message_of(error),
            "type": status.openai_type,
            "param": error.param if isinstance(error, InvalidField) else None,
            "code": status.openai_code,
        }
    }


def _error_response(error: RequestError, path: str) -> Response:
    status = status_of(error).http
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    if status == 401 and path == "/":
        return dashboard.page(status, headers)
    for_triton = path.split("/")[1:2] == ["v2"]
    body = {"error": message_of(error)} if for_triton else openai_error(error)
    return JSONResponse(body, status, headers)
