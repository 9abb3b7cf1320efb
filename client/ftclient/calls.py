"""One call, over as many coordinators as it takes. The two clients only add their own waiting."""

import time
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from ftclient.connection import Connection, Error, Metadata
from ftcluster.network import Address
from ftcluster.v1 import inference_pb2 as pb

Response = TypeVar("Response", bound=Message)

# How long a call goes on trying: while a coordinator answers but cannot serve, and while none does.
_PATIENCE_S, _UNREACHABLE_S = 60.0, 3.0
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Call(Generic[Response]):
    """At another coordinator it starts again. On the wire, a unary call is a stream of one."""

    def __init__(
        self,
        to: Connection,
        method: str,
        request: Message,
        response: type[Response],
        metadata: Metadata | None = None,
    ) -> None:
        self._to, self._request, self._response = to, request, response
        self._path = f"/ftcluster.v1.{method}"
        self._metadata = to.metadata if metadata is None else metadata
        self._deadline = None if to.timeout_s is None else time.monotonic() + to.timeout_s
        self._address: Address | None = None
        self._failure: Error | None = None  # the latest at that address, since its last message
        self._failing_since = 0.0
        self._is_repeated = False

    @property
    def is_whole(self) -> bool:
        """Whether all of its answer arrived before it broke off."""
        return False

    def start(self, address: Address, channel: grpc.Channel | grpc.aio.Channel) -> Any:
        """Begin an attempt, unless this address has been failing for too long."""
        if address != self._address:
            self._address, self._failure = address, None
        patience_s = _PATIENCE_S if self._to.lookout.anyone_answers else _UNREACHABLE_S
        if self._failure and time.monotonic() - self._failing_since > patience_s:
            raise self._failure
        method = channel.unary_stream(
            self._path, type(self._request).SerializeToString, self._response.FromString
        )
        timeout_s = None if self._deadline is None else self._deadline - time.monotonic()
        return method(self._request, timeout=timeout_s, metadata=self._metadata)

    def take(self, response: Response) -> Response:
        self._failure, self._is_repeated = None, False
        return response

    def failed(self, code: grpc.StatusCode, details: str) -> None:
        """Raise an Error, unless another attempt may cure it."""
        if self._failure is None:
            self._failing_since = time.monotonic()
        self._failure = self._to.error(code, details)
        # All of a lost coordinator's calls reach its standby at once, and may fill the queue.
        is_crowded_out = self._is_repeated and code == grpc.StatusCode.RESOURCE_EXHAUSTED
        may_pass = code in _PASSING or is_crowded_out
        if not (self._to.lookout.can_move and may_pass and self._may_repeat()):
            raise self._failure from None
        self._is_repeated = True

    def _may_repeat(self) -> bool:
        return True


class Stream(Call[pb.GenerateResponse]):
    """At another coordinator it resumes, and its messages read as those of one unbroken stream."""

    _request: pb.GenerateRequest

    def __init__(self, to: Connection, request: pb.GenerateRequest) -> None:
        super().__init__(to, "Inference/GenerateStream", request, pb.GenerateResponse)
        self._outputs: dict[int, pb.Output] = {}  # within the request's `resume`
        self._cached_tokens = 0
        self._has_begun = self._resuming = False

    @property
    def is_whole(self) -> bool:
        ended = [output for output in self._outputs.values() if output.finish_reason]
        return len(ended) == (self._request.n or 1)

    def start(self, address: Address, channel: grpc.Channel | grpc.aio.Channel) -> Any:
        self._resuming = self._has_begun
        return super().start(address, channel)

    def take(self, response: pb.GenerateResponse) -> pb.GenerateResponse:
        if not self._to.lookout.can_move:
            return response
        if not self._has_begun:
            self._begin(response)
        elif self._resuming:
            self._join_on(response)
        if self._request.HasField("resume"):
            for output in response.outputs:
                self._remember(output)
        response.usage.cached_tokens = self._cached_tokens
        return super().take(response)

    def _begin(self, first: pb.GenerateResponse) -> None:
        self._has_begun, self._cached_tokens = True, first.usage.cached_tokens
        if first.HasField("seed"):
            self._request.request_id = first.request_id
            self._request.resume.CopyFrom(pb.Resume(seed=first.seed, fingerprint=first.fingerprint))

    def _join_on(self, first: pb.GenerateResponse) -> None:
        if not first.HasField("seed"):  # it has ignored `resume`, and started again
            problem = f"the coordinator at {self._address} is too old to resume a stream"
            raise Error(f"{problem}: upgrade it", grpc.StatusCode.FAILED_PRECONDITION)
        self._resuming = False
        first.ClearField("seed")
        first.ClearField("fingerprint")

    def _remember(self, new: pb.Output) -> None:
        if new.index not in self._outputs:
            self._outputs[new.index] = self._request.resume.outputs.add(index=new.index)
        self._outputs[new.index].token_ids.extend(new.token_ids)
        self._outputs[new.index].finish_reason = new.finish_reason

    def _may_repeat(self) -> bool:
        """Not if it began at a coordinator that is too old to name its seed."""
        return not self._has_begun or self._request.HasField("resume")
