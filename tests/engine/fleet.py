"""Simulated workers: the real stage logic, KV store and codec, behind queues that a seed controls.

Each queue keeps its own order, as a stream does. Which queue moves next is random, and each has
its own random pace, so Stops overtake steps, trail them, and arrive in the middle of one. A copy
of KV blocks is read and written piece by piece, with anything else in between.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import partial

from ftcluster import codec
from ftcluster.steps import StepResult
from ftcoord.engine.deadlines import Pulse
from ftcoord.engine.layout import Worker
from ftcoord.engine.pipeline import largest_step
from ftworker.kv.catalog import Catalog
from ftworker.kv.store import KvStore
from ftworker.stage import Counters, Stage
from ftworker.validation import Bounds, check_step
from tests.engine.symbolic import Crash, make_speculator
from tests.engine.symbolic_kv import StoredCompute, make_store

STEP_S = 0.01


@dataclass
class Defect:
    """It stays with a worker's name through every restart."""

    at: str  # "prepare", "load" or "step"
    does: str  # "hang" with a heartbeat, "freeze" without one, or "crash"
    after: int = 0  # good steps in each life


@dataclass(eq=False)
class Process:
    """One joining of a worker's daemon."""

    worker: Worker
    store: KvStore
    counters: Counters = field(default_factory=Counters)
    catalogs: dict[int, Catalog] = field(default_factory=dict)  # by epoch
    alive: bool = True
    hung: bool = False
    leaving: bool = False
    progress: int = 0
    steps: int = 0
    epoch: int = 0
    received: int = 0
    stage: Stage | None = None
    compute: StoredCompute | None = None
    bounds: Bounds | None = None
    next: Worker | None = None
    link_up: bool = True


class Fleet:
    """Carries out the control's orders. With `on_wire`, steps and results pass the codec.

    `damage` is the chance that a piece of a copy fails its checksum.
    """

    def __init__(self, rng, spec, max_running, *, stage_type=Stage, on_wire=True, damage=0):
        self.random, self.spec, self.max_running = rng, spec, max_running
        self.stage_type, self.on_wire, self.damage = stage_type, on_wire, damage
        self.host_bytes = 1 << 30
        self.control = None
        self.now = 0.0
        self.processes, self.defects, self.refused_drains = {}, {}, []
        self.queues, self._timers = {}, []
        self._paces = defaultdict(lambda: 10 ** rng.uniform(-1, 1))

    def post(self, name, event):
        self.queues.setdefault(name, deque()).append(event)

    def later(self, seconds, event):
        self._timers.append((self.now + seconds, event))

    @property
    def is_still(self):
        return not (self.queues or self._timers)

    def move(self):
        names = list(self.queues)
        if len(names) > 1:
            names = self.random.choices(names, map(self._paces.__getitem__, names))
        self._pop(names[0])

    def tick(self):
        """Fire what is due, and send heartbeats. Whoever has something queued is at work."""
        due = [event for time, event in self._timers if time <= self.now]
        self._timers = [timer for timer in self._timers if timer[0] > self.now]
        for event in due:
            event()
        busy = {name[1] for name in self.queues}
        for worker in self.control.roster.workers:
            process = self.processes[worker]
            process.progress += worker in busy and not process.hung
            pulse = Pulse(process.progress, process.progress, process.epoch, process.received)
            self.control.heard(worker, pulse)
        self.control.tick(self.now)

    def members(self):
        return [p for worker in self.control.roster.workers if (p := self.processes[worker]).alive]

    def start(self, name, capacity, holds=None):
        worker = Worker(name, capacity, holds=holds, host=name, host_bytes=self.host_bytes)
        store = make_store(self.spec, like_a_cpu=self.random.random() < 0.5)
        self.processes[worker] = Process(worker, store)
        self.post(("up", worker), partial(self._join, worker))

    def kill(self, process, *, restart, capacity=None):
        worker, process.alive = process.worker, False
        if self.random.random() < 0.5:
            self._break_link_to(worker)
        self.post(("up", worker), partial(self.control.lost, worker, "killed", crashed=True))
        if restart and not process.leaving:
            again = partial(self.start, worker.name, capacity or worker.capacity)
            self.later(self.random.choice([0, 1]), again)

    def freeze(self, process):
        """It is missed after the timeout, and returns later with its layers."""
        worker, process.alive = process.worker, False
        self.later(0.5, partial(self.control.lost, worker, "silent", crashed=False))
        if not process.leaving:
            wake = partial(self.start, worker.name, worker.capacity, worker.holds)
            self.later(self.random.uniform(0.5, 3), wake)

    def cut(self, process, *, noticed):
        process.link_up = False
        if noticed:
            report = (process.epoch, process.worker, process.next, "cut")
            self._tell(process, partial(self.control.link_failed, *report))

    # The control's orders

    def prepare(self, plan, assignment):
        def prepare(process):
            if self._works(process, "prepare"):
                self._tell(process, partial(self.control.prepared, process.worker, plan.epoch))

        self._order(assignment.worker, prepare)

    def assign(self, plan, assignment):
        def assign(process, *sizes):
            process.catalogs[plan.epoch] = Catalog(plan.epoch, plan.replica)
            kept = process.store.take_up(plan.replica, assignment.role)
            self._compute(process, self._load, plan, assignment, kept, *sizes)

        self._order(assignment.worker, assign, plan.blocks, plan.generations)

    def release(self, worker):
        self._order(worker, lambda process: process.store.release())
        self._order(worker, self._compute, lambda process: setattr(process, "epoch", 0))

    def warm(self, worker, *, load):
        assert not (worker.holds or worker in self.control.plans)

    def fetch(self, worker, source, fetch):
        self._order(worker, self._fetch, self.processes[source], fetch)

    def forget(self, worker, *copies):
        self._order(worker, lambda process: process.store.forget(*copies))

    def seal(self, workers, *blocks):
        for worker in workers:
            self._order(worker, lambda process: process.store.seal(*blocks))

    def restore(self, workers, epoch, generations):
        def restore(process):
            kept = process.compute.restore(epoch, generations)
            self._tell(process, partial(self.control.restored, process.worker, epoch, kept))

        for worker in workers:
            self._order(worker, self._compute, restore)

    def dismiss(self, worker):
        self._order(worker, lambda process: setattr(process, "alive", False))

    def expel(self, worker, _):
        self._order(worker, partial(self.kill, restart=True))

    def refuse_drain(self, worker, cause):
        self.refused_drains.append(cause)

    def step(self, worker, step):
        self._order(worker, self._receive, step)

    def stop(self, workers, stop):
        for worker in workers:
            for _ in range(1 + (self.random.random() < 0.25)):
                self._order(worker, lambda p: p.epoch == stop.epoch and p.stage.stop(stop))

    # What the workers do with them

    def _join(self, worker):
        for namesake in [w for w in self.control.roster.workers if w.name == worker.name]:
            self.control.lost(namesake, "it connected again", crashed=False)
        self.control.joined(worker)

    def _pop(self, name):
        event = self.queues[name].popleft()
        if not self.queues[name]:
            del self.queues[name]
        event()

    def _order(self, worker, action, *arguments):
        process = self.processes[worker]
        self.post(("down", worker), lambda: process.alive and action(process, *arguments))

    def _compute(self, process, action, *arguments):
        def compute():
            if process.alive and not process.hung:
                action(process, *arguments)

        self.post(("cpu", process.worker), compute)

    def _tell(self, process, event):
        worker = process.worker
        self.post(("up", worker), lambda: worker in self.control.roster.workers and event())

    def _break_link_to(self, worker):
        for process in self.members():
            if process.next is worker:
                self.cut(process, noticed=True)

    def _works(self, process, at):
        defect = self.defects.get(process.worker.name)
        if not defect or defect.at != at or process.steps < defect.after:
            return True
        if defect.does == "hang":
            process.hung = True
        elif defect.does == "freeze":
            self.freeze(process)
        else:
            self.kill(process, restart=True)
        return False

    def _load(self, process, plan, assignment, kept, blocks, generations):
        if not self._works(process, "load"):
            return
        kept.reopen(blocks, generations)
        later, placement = plan.layout.groups[assignment.stage + 1 :], plan.layout.placement
        process.epoch, process.received, process.link_up = plan.epoch, 0, True
        process.next = later[0][0] if later else None
        compute = process.compute = StoredCompute(self.spec, kept, assignment.role.layers, blocks)
        process.stage = self.stage_type(
            compute, process.counters, last=not later, speculator=make_speculator(self.random)
        )
        process.bounds = Bounds(
            self.spec,
            blocks,
            step_tokens=largest_step(placement.step_tokens, self.max_running, 0),
            step_rows=self.max_running,
            max_context=placement.context,
            takes_activations=assignment.stage > 0,
            slots=placement.slots,
        )
        answer = partial(self.control.assigned, process.worker, plan.epoch, blocks)
        self._tell(process, answer)

    def _fetch(self, process, source, fetch):
        arrival, pieces = process.store.expect(fetch), source.store.read(fetch)
        link = "copy", (source.worker, process.worker)

        def read():
            if not source.alive or self.random.random() < self.damage:
                self._tell(process, partial(self.control.fetched, fetch.id, failed=True))
            elif piece := next(pieces, None):
                self.post(link, partial(write, piece))
            else:
                self._tell(process, partial(self.control.fetched, fetch.id, failed=False))

        def write(piece):
            if process.alive:
                arrival.write(piece)
                read()

        self.post(link, read)

    def _receive(self, process, step):
        if step.epoch == process.epoch:
            process.received += 1
            if self.on_wire:
                payload = b"" if step.activations is None else step.activations.tobytes()
                step = codec.decode_step(codec.encode_step(step), payload)
                check_step(step, process.bounds)
            self._compute(process, self._run, step)

    def _run(self, process, step):
        def meanwhile(_):
            orders = "down", process.worker
            while orders in self.queues and self.random.random() < 0.3:
                self._pop(orders)

        if step.epoch != process.epoch or not self._works(process, "step"):
            return
        process.catalogs[step.epoch].begin(step)
        process.steps += 1
        self.now += STEP_S
        try:
            output = process.stage.run(step, meanwhile)
        except Crash:
            if process.alive:
                self.kill(process, restart=True)
            return
        process.catalogs[step.epoch].finish(step)
        if isinstance(output, StepResult):
            if self.on_wire:
                output = codec.decode_result(codec.encode_result(output))
            self._tell(process, partial(self.control.on_result, output))
        elif output and process.link_up:
            arrive = partial(self._receive, self.processes[process.next], output)
            self.post(("hop", process.worker), arrive)
