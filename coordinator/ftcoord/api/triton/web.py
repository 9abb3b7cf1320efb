"""Triton's HTTP routes.

A body is JSON. Where the header Inference-Header-Content-Length says how long that JSON is, the
raw bytes of each tensor that has a `binary_data_size` follow it, in order.
"""

import json
import zlib
from collections.abc import Mapping
from io import BytesIO
from itertools import chain
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ftcoord.api.json_text import parse_json
from ftcoord.api.limits import MAX_BODY_BYTES
from ftcoord.api.statuses import InvalidField, TooLarge
from ftcoord.api.tasks import off_loop
from ftcoord.api.triton import signatures
from ftcoord.api.triton.models import Call, Models
from ftcoord.api.triton.tensors import Tensors, WireTensor, describe, to_raw
from ftcoord.errors import InvalidArgument
from ftcoord.service import Service

_JSON_LENGTH = "Inference-Header-Content-Length"


def routes(service: Service) -> list[Route]:
    models = Models(service)

    def signature(request: Request) -> signatures.Signature:
        return signatures.find(**request.path_params)

    async def live(_: Request) -> Response:
        return Response()

    async def ready(request: Request) -> Response:
        if request.path_params:
            signature(request)
        if not models.ready:
            return JSONResponse({"error": "not ready"}, 503)  # an answer, and not a refusal
        return Response()

    async def server_metadata(_: Request) -> Response:
        return JSONResponse(models.server_metadata())

    async def index(_: Request) -> Response:
        return JSONResponse(models.index())

    async def model_metadata(request: Request) -> Response:
        return JSONResponse(signature(request).metadata())

    async def config(request: Request) -> Response:
        return JSONResponse(signature(request).config())

    async def infer(request: Request) -> Response:
        model, content = signature(request).name, await request.body()
        # A short body that is compressed is not a small job.
        size = MAX_BODY_BYTES if "content-encoding" in request.headers else len(content)
        body, inputs = await off_loop(size, _read, content, request.headers)
        wanted = [output.name for output in body.outputs]
        outputs = await models.infer(Call(model, "", body.id, inputs, wanted))
        size = sum(array.size for array in outputs.values())
        return await off_loop(size, _response, model, body, outputs)

    return [
        Route("/v2", server_metadata),
        Route("/v2/health/live", live),
        Route("/v2/health/ready", ready),
        Route("/v2/repository/index", index, methods=["POST"]),
        *(
            route
            for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
            for route in (
                Route(model, model_metadata),
                Route(f"{model}/ready", ready),
                Route(f"{model}/config", config),
                Route(f"{model}/infer", infer, methods=["POST"]),
            )
        ),
    ]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _InputParameters(_Strict):
    binary_data_size: NonNegativeInt | None = Field(None, le=MAX_BODY_BYTES)


class _Input(_Strict):
    name: str
    datatype: str
    shape: list[int] = Field(fail_fast=True)
    data: list[Any] = []
    parameters: _InputParameters = _InputParameters()


class _Output(_Strict):
    name: str
    parameters: dict[str, Any] = {}


class _Body(_Strict):
    id: str = ""
    inputs: list[_Input] = Field(fail_fast=True)
    outputs: list[_Output] = Field([], fail_fast=True)
    parameters: dict[str, Any] = {}


def _read(content: bytes, headers: Mapping[str, str]) -> tuple[_Body, list[WireTensor]]:
    content = _decompress(content, headers.get("content-encoding", "identity"))
    length = headers.get(_JSON_LENGTH, str(len(content)))
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(content)):
        raise InvalidField(_JSON_LENGTH, f"must be from 0 to the body's length, {len(content)}")
    stream = BytesIO(content)
    try:
        body = _Body.model_validate(parse_json(stream.read(int(length))))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise InvalidArgument(f"{'.'.join(map(str, error['loc']))}: {error['msg']}") from None
    for output in body.outputs:
        signatures.check_output_parameters(output.name, output.parameters)

    sizes = [tensor.parameters.binary_data_size for tensor in body.inputs]
    declared, sent = sum(filter(None, sizes)), len(content) - stream.tell()
    if declared != sent:
        raise InvalidField("binary_data_size", f"adds up to {declared} bytes, but {sent} were sent")
    return body, [
        WireTensor(
            t.name, t.datatype, t.shape, _flat(t.data) if size is None else stream.read(size)
        )
        for t, size in zip(body.inputs, sizes, strict=True)
    ]


def _decompress(content: bytes, encoding: str) -> bytes:
    if encoding == "identity":
        return content
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or deflate, by its header
    try:
        content = inflater.decompress(content, MAX_BODY_BYTES + 1)
    except zlib.error:
        raise InvalidField("the body", "is not valid gzip or deflate") from None
    if len(content) > MAX_BODY_BYTES:
        raise TooLarge(f"the body unpacks to more than the limit of {MAX_BODY_BYTES} bytes")
    return content


def _flat(data: list[Any]) -> list[Any]:
    """A tensor's elements may be nested by axis."""
    while data and all(isinstance(item, list) for item in data):
        data = list(chain.from_iterable(data))
    return data


def _response(model: str, body: _Body, outputs: Tensors) -> Response:
    all_binary = body.parameters.get("binary_data_output", False)
    parameters = {output.name: output.parameters for output in body.outputs}
    described, raw = [], []
    for name, array in outputs.items():
        if parameters.get(name, {}).get("binary_data", all_binary):
            raw.append(to_raw(array))
            content: dict[str, Any] = {"parameters": {"binary_data_size": len(raw[-1])}}
        else:
            content = {"data": array.ravel().tolist()}
        described.append(describe(name, array) | content)
    answer = {"model_name": model, "model_version": signatures.VERSION, "outputs": described}
    text = json.dumps(answer | ({"id": body.id} if body.id else {})).encode()
    if not raw:
        return Response(text, media_type="application/json")
    headers = {_JSON_LENGTH: str(len(text))}
    return Response(b"".join([text, *raw]), headers=headers, media_type="application/octet-stream")
