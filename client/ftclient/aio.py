"""The asyncio client. Its methods are those of `Client`, which describes them."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Self, Unpack

import grpc

from ftclient.calls import Call, Response, Stream
from ftclient.connection import Connection, as_operator
from ftclient.lookout import FRESH_S
from ftclient.requests import Conversation, Prompt, Settings, generate_request, tokenize_request
from ftcluster.network import Address, channel_options
from ftcluster.v1 import admin_pb2 as admin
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
        self._lookout, self._choosing = self._to.lookout, asyncio.Lock()
        self._channels = {each: self._open(each) for each in self._to.addresses}

    async def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> pb.GenerateResponse:
        request = generate_request(prompt, settings)
        call = Call(self._to, "Inference/Generate", request, pb.GenerateResponse)
        return await self._answer(call)

    async def stream(
        self, prompt: Prompt, **settings: Unpack[Settings]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        call = Stream(self._to, generate_request(prompt, settings))
        async with aclosing(self._responses(call)) as responses:
            async for response in responses:
                yield response

    async def tokenize(
        self, text: str | Conversation, *, add_special_tokens: bool = True
    ) -> list[int]:
        request = tokenize_request(text, add_special_tokens)
        call = Call(self._to, "Inference/Tokenize", request, pb.TokenizeResponse)
        return list((await self._answer(call)).ids)

    async def detokenize(self, ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(ids=ids)
        call = Call(self._to, "Inference/Detokenize", request, pb.DetokenizeResponse)
        return (await self._answer(call)).text

    async def model(self) -> pb.Model:
        request = pb.GetModelRequest()
        return await self._answer(Call(self._to, "Inference/GetModel", request, pb.Model))

    async def status(self) -> admin.ClusterStatus:
        request = admin.GetStatusRequest()
        return await self._answer(Call(self._to, "Admin/GetStatus", request, admin.ClusterStatus))

    async def drain(self, worker: str, *, cluster_token: str | None = None) -> None:
        request, metadata = admin.DrainRequest(worker=worker), as_operator(cluster_token)
        await self._answer(Call(self._to, "Admin/Drain", request, admin.DrainResponse, metadata))

    async def close(self) -> None:
        await asyncio.to_thread(self._to.close)  # which waits for a survey to end
        for channel in self._channels.values():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _open(self, address: Address) -> grpc.aio.Channel:
        target, tls, options = str(address), self._to.tls, channel_options()
        if tls is None:
            return grpc.aio.insecure_channel(target, options)
        return grpc.aio.secure_channel(target, tls.channel_credentials(), options)

    async def _choose(self) -> Address:
        if not self._lookout.can_move:
            return self._lookout.current
        async with self._choosing:  # or many calls would fill the loop's threads with one wait
            return await asyncio.to_thread(self._lookout.choose)

    async def _answer(self, call: Call[Response]) -> Response:
        responses = [response async for response in self._responses(call)]
        return responses[-1]

    async def _responses(self, call: Call[Response]) -> AsyncGenerator[Response, None]:
        loop = asyncio.get_running_loop()
        while not call.is_whole:
            address = await self._choose()
            attempt = call.start(address, self._channels[address])
            cancel = partial(loop.call_soon_threadsafe, attempt.cancel)
            try:
                with self._lookout.following(address, cancel):
                    async for response in attempt:
                        yield call.take(response)
                return
            except grpc.RpcError as error:
                call.failed(error.code(), error.details() or "")
            except asyncio.CancelledError:
                # gRPC raises this for a call that the lookout has cancelled, too.
                task = asyncio.current_task()
                if not self._lookout.can_move or (task and task.cancelling()):
                    raise
                call.failed(grpc.StatusCode.CANCELLED, "")
            finally:
                attempt.cancel()
            await asyncio.sleep(FRESH_S)
