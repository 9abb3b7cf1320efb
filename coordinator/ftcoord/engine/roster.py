"""Who is here, and how far each worker and link can be trusted."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from ftcoord.engine.layout import Worker

# With `stages: auto`, workers that start together should get one plan, not one each.
_SETTLE_S = 1.0
# In units of failure_timeout_s: the first term of quarantine, and the longest. A failure is
# forgotten when the longest term has passed twice with no other.
_FIRST_TERM, _LONGEST_TERM = 4, 120
_RETRY_LINK_S, _LONGEST_RETRY_LINK_S = 10.0, 600.0


@dataclass
class _Record:
    failures: int = 0
    failed_at: float = 0.0


@dataclass
class _Break:
    cause: str
    since: float
    until: float


class Roster:
    """Failures go by name, so they follow a worker that returns."""

    def __init__(self, failure_timeout_s: float) -> None:
        self.workers: dict[Worker, None] = {}
        self.leaving: dict[Worker, bool] = {}  # whether it insists
        self.settling: dict[Worker, None] = {}
        self._unit_s = failure_timeout_s
        self._now = self._settles_at = 0.0
        self._records: dict[str | frozenset[str], _Record] = {}  # of workers, and of links
        self._quarantined: dict[Worker, float] = {}  # until when
        self._broken: dict[frozenset[Worker], _Break] = {}

    @property
    def healthy(self) -> list[Worker]:
        barred = {*self.leaving, *self.settling, *self._quarantined}
        return [worker for worker in self.workers if worker not in barred]

    @property
    def broken_links(self) -> list[str]:
        return [link.cause for link in self._broken.values()]

    def add(self, worker: Worker, *, settle: bool) -> None:
        self.workers[worker] = None
        self._quarantine(worker)
        if not settle:
            self.settling.clear()
        elif worker not in self._quarantined:
            self.settling[worker] = None
            self._settles_at = self._now + _SETTLE_S

    def remove(self, worker: Worker) -> None:
        for table in (self.workers, self.leaving, self.settling, self._quarantined):
            table.pop(worker, None)
        for link in [link for link in self._broken if worker in link]:
            del self._broken[link]
            self._records.pop(_names(link), None)  # it was the worker that failed

    def failures(self, worker: Worker) -> int:
        record = self._records.get(worker.name)
        return record.failures if record else 0

    def quarantine_s(self, worker: Worker) -> float:
        return self._quarantined.get(worker, self._now) - self._now

    def failed(self, worker: Worker, *, grave: bool = False) -> None:
        """A worker's first failure costs it nothing, unless that is grave."""
        record = self._count(worker.name)
        if grave:
            record.failures = max(record.failures, 2)
        self._quarantine(worker)

    def pardon(self, name: str) -> None:
        self._records.pop(name, None)
        self._quarantined = {w: until for w, until in self._quarantined.items() if w.name != name}

    def break_link(self, one: Worker, other: Worker, cause: str, *, harmful: bool) -> None:
        """A link that takes pipelines down is avoided for longer each time."""
        link, pause_s = frozenset((one, other)), _RETRY_LINK_S
        if harmful:
            failures = self._count(_names(link)).failures
            pause_s = _doubled(pause_s, failures - 1, _LONGEST_RETRY_LINK_S)
        self._broken[link] = _Break(cause, self._now, self._now + pause_s)

    def linked(self, one: Worker, other: Worker) -> bool:
        return not self._broken or frozenset((one, other)) not in self._broken

    def tick(self, now: float, *, no_plan: bool, on_trial: bool) -> bool:
        """Return whether more can be used than before.

        With no plan at all, links get no long rest. While a request is on trial no term runs, or a
        worker that crashes by itself could return and convict it.
        """
        if on_trial:
            for worker in self._quarantined:
                self._quarantined[worker] += now - self._now
        self._now = now
        barred = len(self._quarantined) + len(self._broken) + len(self.settling)
        self._quarantined = {w: until for w, until in self._quarantined.items() if until > now}
        self._broken = {
            link: state
            for link, state in self._broken.items()
            if now < (state.since + _RETRY_LINK_S if no_plan else state.until)
        }
        if self._settles_at <= now:
            self.settling.clear()
        forgotten = now - 2 * _LONGEST_TERM * self._unit_s
        self._records = {key: r for key, r in self._records.items() if r.failed_at > forgotten}
        return barred > len(self._quarantined) + len(self._broken) + len(self.settling)

    def last_resorts(self, in_use: Container[Worker]) -> Iterator[list[Worker]]:
        """The healthy workers with ever more others: the leaving, and then each quarantined one."""
        workers = self.healthy
        if self.leaving:
            workers = [*workers, *self.leaving]
            yield workers

        def distrust(worker: Worker) -> tuple[bool, float]:
            return worker not in in_use, self._records.get(worker.name, _Record()).failed_at

        for worker in sorted(self._quarantined, key=distrust):
            if worker not in self.leaving:
                workers = [*workers, worker]
                yield workers

    def _count(self, key: str | frozenset[str]) -> _Record:
        record = self._records.setdefault(key, _Record())
        record.failures += 1
        record.failed_at = self._now
        return record

    def _quarantine(self, worker: Worker) -> None:
        """A term runs from when the worker is back, so one that keeps flapping never serves it."""
        if (failures := self.failures(worker)) > 1:
            term = _doubled(_FIRST_TERM, failures - 2, _LONGEST_TERM)
            self._quarantined[worker] = self._now + term * self._unit_s


def copies_held(workers: Iterable[Worker], layers: int) -> int:
    """How many whole models these workers have loaded between them."""
    roles = [worker.holds for worker in workers if worker.holds]
    return min(
        sum(role.rank == rank and layer in role.layers for role in roles)
        for rank in range(max((role.ranks for role in roles), default=1))
        for layer in range(layers)
    )


def _names(link: frozenset[Worker]) -> frozenset[str]:
    return frozenset(worker.name for worker in link)


def _doubled(first: float, times: int, most: float) -> float:
    return float(min(first * 2 ** min(times, 32), most))
