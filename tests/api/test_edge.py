"""What the gRPC edge makes of a call that no client can be made to send at will."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from ftcoord.api.grpc_edge import GrpcEdge


def test_a_call_whose_connection_is_gone_counts_as_cancelled():
    async def call():
        edge = GrpcEdge(gate=Mock(), pools=Mock(), service=Mock())
        handler = await edge.intercept_service(AsyncMock(), Mock())
        with pytest.raises(asyncio.CancelledError):
            await handler.stream_stream(None, Mock(peer=lambda: "unknown"))

    asyncio.run(call())
