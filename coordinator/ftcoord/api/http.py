"""What every HTTP request passes through: the gate, the bounds, and the watch on its client."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from ftcluster.security import Gate
from ftcoord.api.http_server import Connection
from ftcoord.api.limits import MAX_BODY_BYTES
from ftcoord.api.refusals import Refusals
from ftcoord.api.statuses import NoSuchRoute, TooLarge, Unauthenticated, WrongMethod, status_of
from ftcoord.api.tasks import run_all
from ftcoord.calls import Call, Pools
from ftcoord.errors import Internal, RequestError
from ftcoord.service import Service

log = logging.getLogger(__name__)

_SLICE_BYTES = 64 << 10
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}


class Edge:
    """The ASGI application. A route sees only whole, admitted requests, and may raise RequestError.

    `error_response` writes such an error in the shape of the API that the path belongs to.
    """

    def __init__(
        self,
        routes: Sequence[Route],
        error_response: Callable[[RequestError, str], Response],
        gate: Gate,
        pools: Pools,
        service: Service,
    ) -> None:
        self._router = Router(routes, redirect_slashes=False)
        self._routes = routes
        self._error_response = error_response
        self._gate = gate
        self._calls = service.calls
        self._pools = pools
        self._refusals = Refusals(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: Connection = scope["state"]["connection"]
        has_body = scope["method"] == "POST"
        pool = self._pools.calls if has_body else self._pools.probes
        outlet = None
        try:
            self._check_key(scope)
            with connection.busy(), suppress(ClientDisconnect):
                async with self._calls.admit(pool, connection.peer) as call:
                    outlet = _Outlet(call, send)
                    request = Request(scope, receive)
                    body = await call.read(_read_body(request, call)) if has_body else b""
                    await run_all([self._route(scope, body, outlet), _watch(receive)])
        except RequestError as error:
            route = next((r.path for r in self._routes if r.path_regex.match(scope["path"])), "")
            self._refusals.note(error, connection.peer, route)
            if outlet and outlet.started:
                connection.close()
                await _until_disconnected(receive)
                return
            response = self._error_response(error, scope["path"])
            response.headers.update(_ERROR_HEADERS.get(status_of(error).http, {}))
            await response(scope, receive, send)

    def _check_key(self, scope: Scope) -> None:
        """Anthropic's clients send the key in a header of their own, and some send both."""
        headers = Headers(scope=scope)
        offers = (headers.get("authorization"), f"Bearer {headers.get('x-api-key', '')}")
        refusals = [self._gate.refusal(scope["path"], offer) for offer in offers]
        if all(refusals):
            raise Unauthenticated(refusals[0])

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


class _Outlet:
    """A call's `send`. A long body goes in slices, so it stays the call's until it is read."""

    def __init__(self, call: Call, send: Send) -> None:
        self.started = False
        self._call = call
        self._send = send

    async def __call__(self, message: Message) -> None:
        self.started = True
        body = message.get("body", b"")
        if len(body) <= _SLICE_BYTES:
            await self._call.write(self._send(message), len(body))
            return
        with self._call.holding(len(body)):
            for start in range(0, len(body), _SLICE_BYTES):
                end = start + _SLICE_BYTES
                more = end < len(body) or message.get("more_body", False)
                await self({**message, "body": body[start:end], "more_body": more})


async def _read_body(request: Request, call: Call) -> bytes:
    refusal = TooLarge(f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise refusal
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        call.received(len(chunk))
        if len(body) > MAX_BODY_BYTES:
            raise refusal
    return bytes(body)


async def _watch(receive: Receive) -> None:
    """The end of the exchange cancels the route."""
    await _until_disconnected(receive)
    raise ClientDisconnect


async def _until_disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
