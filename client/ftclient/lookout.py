"""Which of several coordinators serves. The workers decide that, and its health shows it."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ftcluster.network import Address

FRESH_S = 0.1  # for so long, calls share one survey
_WATCH_S = 0.5
_ANSWER_S = 1.0
_CHECK = "/grpc.health.v1.Health/Check"
_READY, _HAS_WORKERS = "", "workers"


class Lookout:
    """With one address it does nothing. Threads may share one."""

    def __init__(self, channels: Mapping[Address, grpc.Channel]) -> None:
        codec = HealthCheckRequest.SerializeToString, HealthCheckResponse.FromString
        self._checks = {at: channel.unary_unary(_CHECK, *codec) for at, channel in channels.items()}
        self.current = next(iter(channels))
        self.anyone_answers = True
        self.can_move = len(channels) > 1
        self._serving = False
        self._stale_at = 0.0
        self._surveying, self._registering = threading.Lock(), threading.Lock()
        self._calls: dict[Callable[[], object], Address] = {}  # by what cancels each
        self._watching = False

    def choose(self) -> Address:
        """One that is ready, else one with workers, else the earliest, where they will gather."""
        with self._surveying:
            if self.can_move and time.monotonic() >= self._stale_at:
                self._survey()
                self._stale_at = time.monotonic() + FRESH_S
            return self.current

    @contextmanager
    def following(self, address: Address, cancel: Callable[[], object]) -> Iterator[None]:
        """Cancel a call if the workers leave its coordinator, which may be too frozen to say so."""
        with self._registering:
            self._calls[cancel] = address
            if self.can_move and not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="ftclient", daemon=True).start()
        try:
            yield
        finally:
            self._calls.pop(cancel)  # with no lock: a dropped generator ends on any thread

    def close(self) -> None:
        with self._surveying:
            self.can_move = False

    def _survey(self) -> None:
        verdicts = self._ask([self.current], _READY)
        if not any(verdicts.values()):  # the others are left alone while the current one is ready
            verdicts |= self._ask([each for each in self._checks if each != self.current], _READY)
        answering = [each for each in self._checks if each in verdicts]
        self._serving, self.anyone_answers = any(verdicts.values()), bool(answering)
        if not self._serving:
            verdicts = self._ask(answering, _HAS_WORKERS)
        self.current = max(answering, key=lambda at: verdicts.get(at, False), default=self.current)

    def _ask(self, addresses: list[Address], service: str) -> dict[Address, bool]:
        """Of those that answer, whether each passes this health check."""
        request = HealthCheckRequest(service=service)
        checks = {each: self._checks[each].future(request, _ANSWER_S) for each in addresses}
        return {
            address: check.result().status == HealthCheckResponse.SERVING
            for address, check in checks.items()
            if not check.exception()
        }

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_S)
            with self._registering:
                self._watching = self.can_move and bool(self._calls)
                if not self._watching:
                    return
            current = self.choose()
            for cancel, address in self._calls.copy().items():
                if self._serving and address != current:
                    cancel()
