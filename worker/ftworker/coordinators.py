"""Which coordinator of its list a worker belongs with.

Every worker applies one rule to the same answers, so they gather with no consensus: of those that
answer, take the one with the highest standing, and of equals the earliest in the list.
"""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Sequence

import grpc

from ftcluster import codec, network
from ftcluster.errors import UserError
from ftcluster.network import Address
from ftcluster.security import Tls, bearer
from ftcluster.v1 import cluster_pb2 as wire
from ftcluster.v1.cluster_pb2_grpc import MembershipStub

log = logging.getLogger(__name__)

_TIMEOUT_S = 10.0
_ANSWER_S = 2.0  # how long a choice waits for one that is slow to answer
_LONGEST_POLL_S = 0.5
# Trying again cannot cure these.
_REFUSALS = (
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.ALREADY_EXISTS,
)


class Contact:
    """One coordinator. It is asked on a connection of its own, where no weights are in the way."""

    def __init__(self, address: Address, tls: Tls | None, token: str | None) -> None:
        self.address, self._tls, self._metadata = address, tls, bearer(token)
        self.terms: wire.Terms | None = None  # its last answer, unless a call has failed since
        self.refusal: str | None = None
        self.silent_s = 0.0  # counted in waits, so a worker that was itself paused blames nobody
        self._meet = MembershipStub(self.open_channel()).Meet
        self._call: grpc.Future[wire.Terms] | None = None
        self._complaint: str | None = None

    def open_channel(self) -> grpc.Channel:
        return network.open_channel(self.address, self._tls, _TIMEOUT_S, patient=True)

    def ask(self) -> None:
        self.listen(0)
        if self._call is None:
            self._call = self._meet.future(
                codec.VERSION, timeout=_TIMEOUT_S, metadata=self._metadata
            )

    def listen(self, timeout_s: float) -> None:
        """Take the answer, if it comes in that time."""
        if self._call is None:
            return
        try:
            self.terms = self._call.result(timeout_s)
        except grpc.FutureTimeoutError:
            self.silent_s += timeout_s
            return
        except grpc.RpcError as error:
            self.failed(error)
        else:
            self.silent_s, self.refusal, self._complaint = 0.0, None, None
        self._call = None

    def failed(self, error: grpc.RpcError) -> None:
        self.terms, self.refusal = None, self._refusal_in(error)
        if self._complaint != error.details():
            self._complaint = error.details()
            log.warning(
                "waiting for the coordinator at %s (%s); if it is up, check FT_COORDINATOR and "
                "that both or neither use TLS",
                self.address,
                error.details(),
            )

    def _refusal_in(self, error: grpc.RpcError) -> str | None:
        if error.code() in _REFUSALS:
            return f"the coordinator at {self.address} refused: {error.details()}"
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return f"{self.address} takes no workers: give the coordinator's cluster_listen"
        return None


class Coordinators:
    def __init__(self, addresses: Sequence[Address], tls: Tls | None, token: str | None) -> None:
        self._contacts = [Contact(address, tls, token) for address in addresses]
        self.epoch = 0  # the latest that this worker has heard of, from any of them

    def choose(self) -> tuple[Contact, wire.Terms] | None:
        """The one to join, if any answers. One that refuses is passed over, unless all do."""
        for contact in self._contacts:
            contact.ask()
        for contact in self._contacts:
            contact.listen(max(0, _ANSWER_S - contact.silent_s))
        if all(contact.refusal for contact in self._contacts):
            raise UserError(self._contacts[0].refusal)
        return self._best(_ANSWER_S) or self._best(math.inf)

    def watch(
        self,
        home: Contact,
        timeout_s: float,
        ended: threading.Event,
        *,
        leave: Callable[[], None],
        drain: Callable[[], None],
    ) -> None:
        """For as long as a membership lasts, look out for a reason to move to another.

        A pipeline is given up only for a rival that outlasts what a woken coordinator believes,
        and only by a drain, so that its requests end first.
        """
        period_s, outranked_s, draining = min(_LONGEST_POLL_S, timeout_s / 4), 0.0, False
        while len(self._contacts) > 1 and self._poll(period_s, ended):
            best = self._best(timeout_s)
            if best is None or best[0] is home:
                outranked_s = 0.0
                continue
            rival, outranked_s = best[0].address, outranked_s + period_s
            if home.silent_s >= timeout_s:
                log.warning(
                    "%s has been silent for %g s, so trying %s", home.address, timeout_s, rival
                )
                return leave()
            if home.terms and home.terms.standing < wire.STANDING_PIPELINE:
                log.info("%s has no pipeline, so gathering at %s", home.address, rival)
                return leave()
            if outranked_s > 2 * timeout_s and not draining:
                log.info("%s has a pipeline too, so draining to go there", rival)
                draining = True
                drain()
        return None

    def _poll(self, period_s: float, ended: threading.Event) -> bool:
        """Give each a period in which to answer. Return whether the membership still lasts."""
        for contact in self._contacts:
            contact.ask()
        if ended.wait(period_s):
            return False
        for contact in self._contacts:
            contact.silent_s += period_s
            contact.listen(0)
        return True

    def _best(self, patience_s: float) -> tuple[Contact, wire.Terms] | None:
        answers = [(c, c.terms) for c in self._contacts if c.terms and c.silent_s < patience_s]
        self.epoch = max([self.epoch, *(terms.epoch for _, terms in answers)])
        return max(answers, key=lambda answer: answer[1].standing, default=None)
