"""The blocking client. Threads may share one."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Self, Unpack

from ftclient.connection import Connection
from ftclient.requests import Conversation, Prompt, Settings, generate_request, tokenize_request
from ftcluster.network import open_channel
from ftcluster.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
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

        With `tls_ca`, the file of the authority behind the cluster's certificate, it speaks TLS.
        """
        self._to = Connection(address, api_key, tls_ca, timeout_s)
        self._channel = open_channel(self._to.address, self._to.tls)
        self._inference = inference_pb2_grpc.InferenceStub(self._channel)
        self._admin = admin_pb2_grpc.AdminStub(self._channel)

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> pb.GenerateResponse:
        """Continue a text or some token ids, or answer a list of messages."""
        request = generate_request(prompt, settings)
        with self._to.errors():
            return self._inference.Generate(request, **self._to.as_client)

    def stream(
        self, prompt: Prompt, **settings: Unpack[Settings]
    ) -> Generator[pb.GenerateResponse, None, None]:
        """The same, a piece at a time. Closing or dropping the generator stops the work."""
        request = generate_request(prompt, settings)
        call = self._inference.GenerateStream(request, **self._to.as_client)
        try:
            with self._to.errors():
                yield from call
        finally:
            call.cancel()

    def tokenize(self, text: str | Conversation, *, add_special_tokens: bool = True) -> list[int]:
        request = tokenize_request(text, add_special_tokens)
        with self._to.errors():
            return list(self._inference.Tokenize(request, **self._to.as_client).ids)

    def detokenize(self, ids: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(ids=ids)
        with self._to.errors():
            return self._inference.Detokenize(request, **self._to.as_client).text

    def model(self) -> pb.Model:
        with self._to.errors():
            return self._inference.GetModel(pb.GetModelRequest(), **self._to.as_client)

    def status(self) -> admin_pb2.ClusterStatus:
        with self._to.errors():
            return self._admin.GetStatus(admin_pb2.GetStatusRequest(), **self._to.as_client)

    def drain(self, worker: str, *, cluster_token: str | None = None) -> None:
        """Take a worker out with no failed request. The token defaults to FT_CLUSTER_TOKEN."""
        request = admin_pb2.DrainRequest(worker=worker)
        with self._to.errors():
            self._admin.Drain(request, **self._to.as_operator(cluster_token))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
