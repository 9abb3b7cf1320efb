"""The blocking client. Threads may share one."""

import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Self, Unpack

import grpc

from ftclient.calls import Call, Response, Stream
from ftclient.connection import Connection, as_operator
from ftclient.lookout import FRESH_S
from ftclient.requests import Conversation, Prompt, Settings, generate_request, tokenize_request
from ftcluster.v1 import admin_pb2 as admin
from ftcluster.v1 import inference_pb2 as pb


class Client:
    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        tls_ca: str | Path | None = None,
        timeout_s: float | None = None,
    ) -> None:
        """The address and key default to FT_ADDRESS and FT_API_KEY. `timeout_s` is for each call.

        With a standby's address after a comma, calls outlive their coordinator.
        With `tls_ca`, the file of the authority behind the cluster's certificate, it speaks TLS.
        """
        self._to = Connection(address, api_key, tls_ca, timeout_s)

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> pb.GenerateResponse:
        """Continue a text or some token ids, or answer a list of messages."""
        request = generate_request(prompt, settings)
        return self._answer(Call(self._to, "Inference/Generate", request, pb.GenerateResponse))

    def stream(
        self, prompt: Prompt, **settings: Unpack[Settings]
    ) -> Generator[pb.GenerateResponse, None, None]:
        """The same, a piece at a time. Closing or dropping the generator stops the work."""
        yield from self._responses(Stream(self._to, generate_request(prompt, settings)))

    def tokenize(self, text: str | Conversation, *, add_special_tokens: bool = True) -> list[int]:
        request = tokenize_request(text, add_special_tokens)
        call = Call(self._to, "Inference/Tokenize", request, pb.TokenizeResponse)
        return list(self._answer(call).ids)

    def detokenize(self, ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(ids=ids)
        call = Call(self._to, "Inference/Detokenize", request, pb.DetokenizeResponse)
        return self._answer(call).text

    def model(self) -> pb.Model:
        return self._answer(Call(self._to, "Inference/GetModel", pb.GetModelRequest(), pb.Model))

    def status(self) -> admin.ClusterStatus:
        request = admin.GetStatusRequest()
        return self._answer(Call(self._to, "Admin/GetStatus", request, admin.ClusterStatus))

    def drain(self, worker: str, *, cluster_token: str | None = None) -> None:
        """Take a worker out with no failed request. The token defaults to FT_CLUSTER_TOKEN."""
        request, metadata = admin.DrainRequest(worker=worker), as_operator(cluster_token)
        self._answer(Call(self._to, "Admin/Drain", request, admin.DrainResponse, metadata))

    def close(self) -> None:
        self._to.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, call: Call[Response]) -> Response:
        return list(self._responses(call))[-1]

    def _responses(self, call: Call[Response]) -> Generator[Response, None, None]:
        while not call.is_whole:
            address = self._to.lookout.choose()
            attempt = call.start(address, self._to.channels[address])
            try:
                with self._to.lookout.following(address, attempt.cancel):
                    yield from map(call.take, attempt)
                return
            except grpc.RpcError as error:
                call.failed(error.code(), error.details() or "")
            finally:
                attempt.cancel()
            time.sleep(FRESH_S)
