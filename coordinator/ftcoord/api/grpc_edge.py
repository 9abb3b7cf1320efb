"""What every call to the clients' gRPC port passes through: the gate, and the bounds.

gRPC reads a unary request before its handler runs, and writes the response after, for as long as
the client cares to take. So each method is served as a stream, which is the same on the wire, and
its reads and writes are made here. A handler may raise RequestError.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from ftcluster import linux
from ftcluster.network import Address
from ftcluster.security import OPEN_PATHS, Gate
from ftcoord.api.limits import MAX_BODY_BYTES
from ftcoord.api.refusals import Refusals
from ftcoord.api.statuses import (
    InvalidField,
    NoSuchRoute,
    TooLarge,
    Unauthenticated,
    message_of,
    status_of,
)
from ftcoord.calls import Call, Pools
from ftcoord.errors import RequestError
from ftcoord.service import Service

Context = grpc.aio.ServicerContext[bytes, bytes]


class GrpcEdge(grpc.aio.ServerInterceptor):
    port: int  # set once it is bound

    def __init__(self, gate: Gate, pools: Pools, service: Service) -> None:
        self._gate = gate
        self._calls = service.calls
        self._pools = pools
        self._refusals = Refusals(service)

    async def intercept_service(
        self,
        continuation: Callable[[Any], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)

        async def serve(_: object, context: Context) -> None:
            await self._serve(handler, handler_call_details, context)

        return grpc.stream_stream_rpc_method_handler(serve)

    async def _serve(
        self, handler: Any, details: grpc.HandlerCallDetails, context: Context
    ) -> None:
        address = unquote(context.peer()).partition(":")[2]
        if not address:  # its connection closed before the call was taken up
            raise asyncio.CancelledError
        peer = Address.parse(address)
        call = None
        try:
            if refusal := self._gate.refusal_of_call(details):
                raise Unauthenticated(refusal)
            if handler is None:
                raise NoSuchRoute(f"there is no method {details.method}")
            is_probe = details.method in OPEN_PATHS or details.method.endswith("/GetStatus")
            pool = self._pools.probes if is_probe and handler.unary_unary else self._pools.calls
            async with self._calls.admit(pool, peer) as call:
                await _Exchange(handler, call, context).run()
        except RequestError as error:
            self._refusals.note(error, peer, details.method if handler else "")
            if call and call.writing:
                # A status would wait behind the unread message, and gRPC offers no other way out.
                await asyncio.to_thread(linux.shut_down_connection, self.port, peer.host, peer.port)
                await asyncio.Future()  # until gRPC notices, and cancels this
            await context.abort(status_of(error).grpc, message_of(error))


class _Exchange:
    """Runs a handler, and is the context that the handler sees."""

    def __init__(self, handler: Any, call: Call, context: Context) -> None:
        self._handler = handler
        self._call = call
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def run(self) -> None:
        handler = self._handler
        method = handler.unary_unary or handler.unary_stream or handler.stream_stream
        given = self._requests() if handler.request_streaming else await self._request()
        result = method(given, self)
        if inspect.isasyncgen(result):
            async for response in result:
                await self.write(response)
        elif (response := await result) is not None:
            await self.write(response)

    async def write(self, response: Any) -> None:
        data = self._handler.response_serializer(response)
        with self._call.holding(len(data)):
            await self._call.write(self._context.write(data), len(data))

    async def _request(self) -> Any:
        data = await self._call.read(self._context.read())
        if not isinstance(data, bytes):  # gRPC withholds a message that is past its limit
            raise TooLarge(f"no request of at most {MAX_BODY_BYTES} bytes arrived")
        self._call.received(len(data))
        return self._parse(data)

    async def _requests(self) -> AsyncIterator[Any]:
        """A stream may rest between requests for as long as it likes."""
        while isinstance(data := await self._context.read(), bytes):
            yield self._parse(data)

    def _parse(self, data: bytes) -> Any:
        try:
            return self._handler.request_deserializer(data)
        except DecodeError:
            raise InvalidField("the request", "is not this method's protobuf message") from None
