"""The one queue of all replicas. Calls take turns in it, so a large one holds up no other."""

from collections import OrderedDict
from collections.abc import Iterator

from ftcoord.engine.jobs import Call, Job


class JobQueue:
    def __init__(self) -> None:
        self._turns: OrderedDict[Call, None] = OrderedDict()
        self._jobs = 0
        self.multi_job_calls: dict[Call, None] = {}  # the calls that have several jobs running
        self.parked: set[Job] = set()  # they wait for the plan that will have their KV blocks

    def __len__(self) -> int:
        return self._jobs

    @property
    def calls(self) -> int:
        return len(self._turns)

    def heads(self) -> Iterator[Job]:
        """The first job of each call, in turn."""
        heads = (next(iter(call.waiting)) for call in self._turns)
        return (job for job in heads if job not in self.parked)

    def add(self, job: Job) -> None:
        call = job.state.call
        call.waiting[job] = None
        self._turns[call] = None
        self._jobs += 1

    def put_back(self, job: Job) -> None:
        """Queue a job of a request that has begun, ahead of all others."""
        self.add(job)
        job.state.call.waiting.move_to_end(job, last=False)
        self.favour(job.state.call)

    def favour(self, call: Call) -> None:
        self._turns.move_to_end(call, last=False)

    def discard(self, job: Job) -> None:
        call = job.state.call
        if job in call.waiting:
            del call.waiting[job]
            self._jobs -= 1
            if not call.waiting:
                del self._turns[call]

    def started(self, job: Job) -> None:
        call = job.state.call
        self.discard(job)
        if call.waiting:
            self._turns.move_to_end(call)
        call.running += 1
        if call.running == 2:
            self.multi_job_calls[call] = None

    def stopped(self, job: Job) -> None:
        call = job.state.call
        call.running -= 1
        if call.running == 1:
            del self.multi_job_calls[call]
