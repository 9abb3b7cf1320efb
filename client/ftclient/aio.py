"""The asyncio client. Its methods are those of `Client`, which describes them."""

from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Self, Unpack

import grpc

from ftclient.connection import Connection
from ftclient.requests import Conversation, Prompt, Settings, generate_request, tokenize_request
from ftcluster.network import channel_options
from ftcluster.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from ftcluster.v1 import inference_pb2 as pb


class AsyncClient:
    """Make it on the event loop that will use it. Cancelling a task stops the work of its call."""

    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        tls_ca: str | Path | None = None,
        timeout_s: float | None = None,
    ) -> None:
        self._to = Connection(address, api_key, tls_ca, timeout_s)
        target, tls, options = str(self._to.address), self._to.tls, channel_options()
        if tls is None:
            self._channel = grpc.aio.insecure_channel(target, options)
        else:
            self._channel = grpc.aio.secure_channel(target, tls.channel_credentials(), options)
        self._inference = inference_pb2_grpc.InferenceStub(self._channel)
        self._admin = admin_pb2_grpc.AdminStub(self._channel)

    async def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> pb.GenerateResponse:
        request = generate_request(prompt, settings)
        with self._to.errors():
            return await self._inference.Generate(request, **self._to.as_client)

    async def stream(
        self, prompt: Prompt, **settings: Unpack[Settings]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        request = generate_request(prompt, settings)
        call = self._inference.GenerateStream(request, **self._to.as_client)
        try:
            with self._to.errors():
                async for response in call:
                    yield response
        finally:
            call.cancel()

    async def tokenize(
        self, text: str | Conversation, *, add_special_tokens: bool = True
    ) -> list[int]:
        request = tokenize_request(text, add_special_tokens)
        with self._to.errors():
            return list((await self._inference.Tokenize(request, **self._to.as_client)).ids)

    async def detokenize(self, ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(ids=ids)
        with self._to.errors():
            return (await self._inference.Detokenize(request, **self._to.as_client)).text

    async def model(self) -> pb.Model:
        with self._to.errors():
            return await self._inference.GetModel(pb.GetModelRequest(), **self._to.as_client)

    async def status(self) -> admin_pb2.ClusterStatus:
        with self._to.errors():
            return await self._admin.GetStatus(admin_pb2.GetStatusRequest(), **self._to.as_client)

    async def drain(self, worker: str, *, cluster_token: str | None = None) -> None:
        request = admin_pb2.DrainRequest(worker=worker)
        with self._to.errors():
            await self._admin.Drain(request, **self._to.as_operator(cluster_token))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
