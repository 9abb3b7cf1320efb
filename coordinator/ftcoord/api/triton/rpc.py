"""Triton's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc

from ftcluster.triton import triton_pb2 as pb
from ftcluster.triton import triton_pb2_grpc
from ftcoord.api.refusals import Refusals
from ftcoord.api.statuses import message_of
from ftcoord.api.triton import signatures
from ftcoord.api.triton.models import Call, Models
from ftcoord.api.triton.tensors import Tensors, WireTensor, describe, to_raw
from ftcoord.calls import current_call
from ftcoord.errors import InvalidArgument, NotFound, RequestError
from ftcoord.service import Service

Context = grpc.aio.ServicerContext[Any, Any]

# A stream is not read further while this many of its requests are unanswered.
_MAX_REQUESTS_A_STREAM = 1024


def add_service(server: grpc.aio.Server, service: Service) -> str:
    triton_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(_Triton(service), server)
    return "inference.GRPCInferenceService"


class _Triton(triton_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._models = Models(service)
        self._refusals = Refusals(service)

    async def ServerLive(self, request: object, context: Context) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: object, context: Context) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._models.ready)

    async def ServerMetadata(self, request: object, context: Context) -> pb.ServerMetadataResponse:
        return pb.ServerMetadataResponse(**self._models.server_metadata())

    async def RepositoryIndex(
        self, request: object, context: Context
    ) -> pb.RepositoryIndexResponse:
        index = pb.RepositoryIndexResponse.ModelIndex
        return pb.RepositoryIndexResponse(models=[index(**model) for model in self._models.index()])

    async def ModelReady(
        self, request: pb.ModelReadyRequest, context: Context
    ) -> pb.ModelReadyResponse:
        try:
            signatures.find(request.name, request.version)
        except NotFound:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=self._models.ready)

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: Context
    ) -> pb.ModelMetadataResponse:
        signature = signatures.find(request.name, request.version)
        return pb.ModelMetadataResponse(**signature.metadata())

    async def ModelConfig(
        self, request: pb.ModelConfigRequest, context: Context
    ) -> pb.ModelConfigResponse:
        signature = signatures.find(request.name, request.version)
        return pb.ModelConfigResponse(config=pb.ModelConfig(**signature.config()))

    async def ModelInfer(
        self, request: pb.ModelInferRequest, context: Context
    ) -> pb.ModelInferResponse:
        outputs = await self._models.infer(_call(request))
        return _response(request, outputs)

    async def ModelStreamInfer(  # type: ignore[override]  # it writes instead of yielding
        self, requests: AsyncIterator[pb.ModelInferRequest], context: Context
    ) -> None:
        """After the client's half-close, the requests in progress are still answered."""
        turn, places = asyncio.Lock(), asyncio.Semaphore(_MAX_REQUESTS_A_STREAM)

        async def write(response: pb.ModelStreamInferResponse) -> None:
            async with turn:  # gRPC takes one write at a time
                await context.write(response)

        async with asyncio.TaskGroup() as group:
            async for request in requests:
                await places.acquire()
                answering = group.create_task(self._stream(request, write))
                answering.add_done_callback(lambda _: places.release())

    async def _stream(
        self,
        request: pb.ModelInferRequest,
        write: Callable[[pb.ModelStreamInferResponse], Awaitable[None]],
    ) -> None:
        async def send(outputs: Tensors, final: bool = False, error: str = "") -> None:
            response = _response(request, outputs)
            response.parameters["triton_final_response"].bool_param = final
            await write(pb.ModelStreamInferResponse(error_message=error, infer_response=response))

        call = current_call.get()
        with call.holding(request.ByteSize()):
            try:
                await send(await self._models.infer(_call(request), send), final=True)
            except RequestError as error:
                self._refusals.note(error, call.peer, "a request on a Triton stream")
                await send({}, final=True, error=message_of(error))


def _call(request: pb.ModelInferRequest) -> Call:
    raw = request.raw_input_contents
    if raw and (len(raw) != len(request.inputs) or any(map(_elements, request.inputs))):
        raise InvalidArgument("raw_input_contents needs one entry for each input, and no contents")
    for output in request.outputs:
        signatures.check_output_parameters(output.name, output.parameters)
    inputs = [
        WireTensor(t.name, t.datatype, t.shape, raw[index] if raw else _elements(t))
        for index, t in enumerate(request.inputs)
    ]
    outputs = [output.name for output in request.outputs]
    return Call(request.model_name, request.model_version, request.id, inputs, outputs)


def _elements(tensor: pb.ModelInferRequest.InferInputTensor) -> Sequence[Any]:
    return next((values for _, values in tensor.contents.ListFields()), ())


def _response(request: pb.ModelInferRequest, outputs: Tensors) -> pb.ModelInferResponse:
    # Always raw, because tritonclient reads numbers from nowhere else.
    described = pb.ModelInferResponse.InferOutputTensor
    return pb.ModelInferResponse(
        model_name=request.model_name,
        model_version=signatures.VERSION,
        id=request.id,
        outputs=[described(**describe(name, array)) for name, array in outputs.items()],
        raw_output_contents=map(to_raw, outputs.values()),
    )
