"""What the APIs see of the cluster. Everything here runs on the event loop."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

from ftcluster import linux
from ftcluster.v1.admin_pb2 import ClusterStatus
from ftcoord.calls import Calls, current_call
from ftcoord.checkpoints import Checkpoint
from ftcoord.cluster.cluster import Cluster
from ftcoord.config import Config
from ftcoord.engine.request import Request, Update
from ftcoord.errors import RequestError, Unavailable
from ftcoord.pacer import Pacer

log = logging.getLogger(__name__)

# What Python's objects take, in bytes.
_PROMPT_TOKEN_BYTES, _SAMPLED_TOKEN_BYTES, _CANDIDATE_BYTES = 40, 250, 110

Outcome = Literal["finished", "cancelled", "failed", "refused"]


@dataclass
class RequestRecord:
    """How a request went. It holds no text, so it is safe to log."""

    id: str
    prompt_tokens: int
    sequences: int
    outcome: Outcome = "cancelled"
    cached_tokens: int = 0
    new_tokens: int = 0  # of all outputs
    first_token_s: float | None = None
    total_s: float = 0.0


class Generation:
    """A running request: iterate over its updates inside a `with`, whose end cancels it.

    Its prompt and its unread updates count against the call that submitted it.
    """

    def __init__(self, service: Service, request: Request) -> None:
        self._service = service
        self._began = time.monotonic()
        self._record = RequestRecord(
            request.id, len(request.prompt), max(request.n, request.beam_width)
        )
        self._unfinished = len(request.indexes)
        self._unread: dict[int, Update] = {}
        self._error: RequestError | None = None
        self._turn = asyncio.Event()  # set while the reader may take what is unread
        self._call = current_call.get()
        self._token_bytes = _SAMPLED_TOKEN_BYTES + request.top_logprobs * _CANDIDATE_BYTES
        self._held = 0
        try:
            self._cluster = service.accepting()
            self._state = self._cluster.submit(request, self._receive)
        except RequestError as error:
            error.request_id, self._record.outcome = request.id, "refused"
            self._report()
            raise
        self._hold(len(request.prompt) * _PROMPT_TOKEN_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hold(-self._held)
        if self._unfinished:
            self._cluster.cancel(self._state)
            self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        if self._unfinished:
            await self._turn.wait()
        if not self._unread:
            raise self._error or StopAsyncIteration
        update = self._unread.pop(next(iter(self._unread)))
        if not self._unread:
            self._turn.clear()
        size = len(update.sampled) * self._token_bytes
        self._held -= size
        self._call.free_on_write(size)
        return update

    def _hold(self, size: int) -> None:
        self._held += size
        self._call.hold(size)

    def _receive(self, update: Update | RequestError) -> None:
        record = self._record
        if isinstance(update, RequestError):
            self._error, record.outcome = update, "failed"
            update.accepted = True
            self._close()
            self._wake()
            return
        if record.first_token_s is None:
            record.first_token_s = time.monotonic() - self._began
            record.cached_tokens = update.cached_tokens
            self._wake()
        elif not self._unread:
            self._service.pacer.add(self._turn.set)
        tokens = len(update.sampled)
        record.new_tokens += tokens
        self._service.tokens_generated += tokens
        self._hold((tokens + len(update.prompt_logprobs)) * self._token_bytes)
        # The engine never waits for a reader. What a slow one has not read is merged.
        if (earlier := self._unread.setdefault(update.index, update)) is not update:
            earlier.extend(update)
        if update.finish is not None:
            self._unfinished -= 1
        if not self._unfinished:
            record.outcome = "finished"
            self._close()
            self._wake()

    def _wake(self) -> None:
        """The first token and the end skip the pacer's queue. Only the next step goes before."""
        asyncio.get_running_loop().call_soon(self._turn.set)

    def _close(self) -> None:
        record, self._unfinished = self._record, 0
        record.total_s = time.monotonic() - self._began
        log.info(
            "%s after %.2f s: %d tokens in, %d out%s",
            record.outcome,
            record.total_s,
            record.prompt_tokens,
            record.new_tokens,
            f": {self._error}" if self._error else "",
            extra={"request_id": record.id, "unlimited": True},
        )
        self._report()

    def _report(self) -> None:
        for observer in self._service.observers:
            observer(self._record)


class Service:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.cluster: Cluster | None = None  # None until the checkpoint is open
        self.opening = "opening the checkpoint"
        self.closing = False
        self.join_command = ""
        self.tokens_generated = 0
        self.refusals = Counter[str]()  # by reason
        memory = config.max_client_memory or linux.available_memory() // 4
        self.calls = Calls(memory, config.client_timeout_s)
        self.pacer = Pacer()
        self.observers: list[Callable[[RequestRecord], None]] = []  # told when a request ends

    @property
    def checkpoint(self) -> Checkpoint:
        return self._opened().checkpoint

    @property
    def max_context(self) -> int:
        return self._opened().engine.max_context

    @property
    def ready(self) -> bool:
        return self.cluster is not None and self.cluster.control.ready and not self.closing

    def submit(self, request: Request) -> Generation:
        """Start a request. While a lost pipeline is being replaced, it waits."""
        return Generation(self, request)

    def accepting(self) -> Cluster:
        cluster = self._opened()
        if self.closing or not cluster.control.has_served:
            raise Unavailable(self._reason())
        return cluster

    async def drain(self, name: str) -> None:
        await self._opened().drain(name)

    def status(self) -> ClusterStatus:
        status = self.cluster.status() if self.cluster else ClusterStatus()
        status.ready, status.reason = self.ready, self._reason()
        status.model, status.tokens_generated = self.config.name, self.tokens_generated
        status.join_command = self.join_command
        return status

    def _reason(self) -> str:
        if self.closing:
            return "the coordinator is shutting down"
        return self.cluster.control.reason if self.cluster else self.opening

    def _opened(self) -> Cluster:
        if self.cluster is None:
            raise Unavailable(self._reason())
        return self.cluster
