"""The real engine, plan control, codec and stage logic, over a network that a seed controls.

Each queue keeps its own order, as a stream does. Which queue moves next is random, and each has
its own random pace, so Stops overtake steps, trail them, and arrive in the middle of one.
"""

import random
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ftcluster import codec
from ftcluster.sampling import Sampling
from ftcluster.spec import BLOCK_TOKENS
from ftcluster.steps import StepResult
from ftcoord.engine.control import Control
from ftcoord.engine.engine import Engine, Policy
from ftcoord.engine.layout import Worker
from ftcoord.engine.placement import Capacity
from ftcoord.engine.request import Request
from ftcoord.engine.scheduler import largest_step
from ftcoord.engine.stage_policy import StagePolicy
from ftcoord.errors import FailedPrecondition, Internal, RequestError, ResourceExhausted
from ftworker.stage import Counters, Stage
from ftworker.validation import Bounds, check_step
from tests.engine import symbolic
from tests.engine.symbolic import POISON, Crash, SymbolicCompute

MOST_EVENTS = 300_000


@dataclass
class Client:
    request: Request
    state: object = None
    outputs: dict = field(default_factory=lambda: defaultdict(list))
    prompt_logprobs: list = field(default_factory=list)
    finished: int = 0
    error: RequestError | None = None
    cancelled: bool = False

    def hear(self, update):
        assert not (self.cancelled or self.error), "an update came after the end"
        if isinstance(update, RequestError):
            self.error = update
            return
        self.outputs[update.index] += [(sample.token, sample.logprob) for sample in update.sampled]
        self.prompt_logprobs += [
            (sample.token, sample.logprob) for sample in update.prompt_logprobs
        ]
        self.finished += update.finish is not None


@dataclass
class Process:
    """A worker's daemon."""

    worker: Worker
    counters: Counters = field(default_factory=Counters)
    alive: bool = True
    epoch: int = 0
    stage: Stage | None = None
    bounds: Bounds | None = None
    next: Worker | None = None
    link_up: bool = True


class Simulation:
    def __init__(self, seed, stages, *, faults=0, poison=False, stage_type=Stage, model="plain"):
        self.random = rng = random.Random(seed)
        self.faults, self.faults_left, self.stage_type = faults, faults, stage_type
        self.blocks, self.max_running = rng.choice([6, 8, 12, 40]), rng.choice([3, 5, 32])
        self.spec = symbolic.MODELS[model]
        placer = symbolic.make_placer(
            self.spec,
            kv_cache_tokens=self.blocks * BLOCK_TOKENS,
            max_running=3 if self.spec.is_recurrent else 256,  # which bounds its slots
        )
        shortcuts = [rng.random() < 0.7 and not self.spec.is_recurrent for _ in range(2)]
        policy = Policy(self.max_running, 100, *shortcuts)
        self.engine = Engine(policy, placer.context)
        stage_policy = StagePolicy(placer, rng.choice([stages, "auto"]), stages)
        self.control = Control(self.engine, stage_policy, self, 1, note=lambda _: None)
        self.queues, self.paces = defaultdict(deque), defaultdict(lambda: 10 ** rng.uniform(-1, 1))
        self.processes, self.clients, self.now = {}, [], 0.0
        self.stems = [[rng.randrange(POISON) for _ in range(60)] for _ in range(2)]
        self.poison = poison
        for _ in range(stages):
            self._start_worker()

    def run(self):
        self._settle()
        count = self.random.randint(1, 12)
        for index in range(count):
            self._post("clients", partial(self._submit, self.poison and index == count // 2))
        self._settle()
        self._check()
        return self

    def _settle(self):
        for _ in range(MOST_EVENTS):
            self.control.flush()
            if moving := [name for name, queue in self.queues.items() if queue]:
                (name,) = self.random.choices(moving, [self.paces[name] for name in moving])
                self.queues[name].popleft()()
                if self.faults_left and self.engine.requests and self.random.random() < 0.01:
                    self.faults_left -= 1
                    self._disturb()
            elif not self._pass_time():
                return
        raise AssertionError("livelock")

    def _pass_time(self):
        self.now += 60
        self.control.tick(self.now)
        return any(self.queues.values())

    def _post(self, name, event):
        self.queues[name].append(event)

    def _check(self):
        assert self.control.ready, self.control.reason
        assert not self.engine.requests, "hang: a request never ended"
        scheduler = self.engine.scheduler
        assert not scheduler.in_flight, "hang: a step never came back"
        scheduler.kv.pool.audit()
        assert not (scheduler.kv.slots and scheduler.kv.slots.used), "a slot leaked"
        assert scheduler.kv.pool.used == scheduler.running_sequences == self.engine.queued == 0
        for assignment in self.control.active.layout.assignments():
            stage = self.processes[assignment.worker].stage
            assert not (stage.live or stage.stopped or stage.histories), "a stage leaked"
        for client in self.clients:
            self._check_client(client)

    def _check_client(self, client):
        request = client.request
        if POISON in request.prompt:
            assert client.cancelled or isinstance(client.error, Internal)
            return
        if request.beam_width > 1:
            expected = symbolic.expected_beams(request)[: request.n]
        else:
            expected = [symbolic.expected_sample(request, index) for index in range(request.n)]
        if isinstance(client.error, ResourceExhausted):
            positions = len(request.prompt) + request.beam_width * (request.max_new_tokens + 32)
            assert request.beam_width > 1 and positions > self.blocks * BLOCK_TOKENS
        elif client.error:
            assert isinstance(client.error, Internal) and self.faults >= 3
        elif not client.cancelled:
            assert client.finished == request.n
            assert [client.outputs[index] for index in range(request.n)] == expected
        for index, output in client.outputs.items():
            assert output == expected[index][: len(output)]
        if request.prompt_logprobs and client.outputs:
            states = [symbolic.state_of(request.prompt[:n]) for n in range(1, len(request.prompt))]
            pairs = zip(states, request.prompt[1:], strict=True)
            assert client.prompt_logprobs == [(t, symbolic.logprob(state, t)) for state, t in pairs]

    # Clients

    def _submit(self, poisoned):
        rng = self.random
        prompt = rng.choice(self.stems)[: rng.randrange(60)]
        prompt += [rng.randrange(POISON) for _ in range(rng.randint(1, 10))]
        width = rng.choice([1, 1, 1, 2, 3])
        request = Request(
            id="",
            prompt=[*prompt, POISON] if poisoned else prompt,
            max_new_tokens=rng.randint(1, min(60, self.blocks * BLOCK_TOKENS - len(prompt) - 1)),
            sampling=Sampling(seed=rng.randrange(3)),
            end_ids=frozenset(rng.sample(range(POISON), rng.choice([0, 0, 1]))),
            prompt_logprobs=rng.random() < 0.2,
            n=rng.randint(1, width) if width > 1 else rng.choice([1, 1, 3]),
            beam_width=width,
        )
        self.clients.append(client := Client(request))
        client.state = self.engine.submit(request, client.hear)
        if rng.random() < 0.3:
            for _ in range(rng.randrange(30)):
                self._post(("cancel", id(client)), lambda: None)
            for _ in range(2):
                self._post(("cancel", id(client)), partial(self._cancel, client))

    def _cancel(self, client):
        client.cancelled = client.finished < client.request.n and not client.error
        self.engine.cancel(client.state)

    # Faults

    def _start_worker(self):
        # A slow worker makes for short steps, and so for prompts in many chunks.
        speed = self.random.choice([1e5, 1e6, 1e9])
        worker = Worker(f"w{len(self.processes)}", Capacity(1 << 30, speed, speed))
        self.processes[worker] = Process(worker)
        self._post(("up", worker), partial(self.control.joined, worker))

    def _disturb(self):
        alive = [self.processes[w] for w in self.control.workers if self.processes[w].alive]
        process = self.random.choice(alive) if alive else None
        kind = self.random.choice(["kill", "restart", "add", "cut", "drain", "terminate"])
        if kind == "add" or process is None:
            self._start_worker()
        elif kind in ("kill", "restart"):
            self._kill(process, restart=kind == "restart")
        elif kind == "cut" and process.next:
            process.link_up = False
            report = (process.epoch, process.worker, process.next, "cut")
            self._tell(process, partial(self.control.link_failed, *report))
        elif kind in ("drain", "terminate"):
            with suppress(FailedPrecondition):
                self.control.drain(process.worker, insist=kind == "terminate")

    def _kill(self, process, *, restart):
        process.alive = False
        self._post(("up", process.worker), partial(self.control.lost, process.worker, "killed"))
        if restart or not any(other.alive for other in self.processes.values()):
            self._post("restarts", self._start_worker)

    # The coordinator's orders, and what the workers do with them

    def _order(self, worker, action, *arguments):
        process = self.processes[worker]
        self._post(("down", worker), lambda: process.alive and action(process, *arguments))

    def _compute(self, process, action, *arguments):
        self._post(("cpu", process.worker), lambda: process.alive and action(process, *arguments))

    def _tell(self, process, event):
        self._post(
            ("up", process.worker), lambda: process.worker in self.control.workers and event()
        )

    def prepare(self, plan, assignment):
        self._order(
            assignment.worker,
            self._tell,
            partial(self.control.prepared, assignment.worker, plan.epoch),
        )

    def assign(self, plan, assignment):
        self._order(assignment.worker, self._compute, self._load, plan, assignment)

    def release(self, worker):
        self._order(worker, lambda process: setattr(process, "epoch", 0))

    def dismiss(self, worker):
        self._order(worker, partial(self._kill, restart=False))

    def step(self, worker, step):
        self._order(worker, self._compute, self._run, codec.encode_step(step))

    def stop(self, workers, stop):
        for worker in workers:
            for _ in range(self.random.choice([1, 1, 1, 2])):
                self._order(worker, lambda p: p.epoch == stop.epoch and p.stage.stop(stop))

    def _load(self, process, plan, assignment):
        later = plan.layout.groups[assignment.stage + 1 :]
        process.epoch, process.link_up = plan.epoch, True
        process.next = later[0][0] if later else None
        process.stage = self.stage_type(
            SymbolicCompute(self.spec), process.counters, last=not later
        )
        tokens = largest_step(plan.layout.placement.step_tokens, self.max_running, 0)
        sizes = self.blocks, tokens, self.max_running, self.blocks * BLOCK_TOKENS
        process.bounds = Bounds(
            self.spec,
            *sizes,
            takes_activations=assignment.stage > 0,
            slots=plan.layout.placement.slots,
        )
        self._tell(
            process, partial(self.control.assigned, assignment.worker, plan.epoch, self.blocks)
        )

    def _run(self, process, message):
        def meanwhile(_):
            orders = self.queues["down", process.worker]
            while orders and self.random.random() < 0.3:
                orders.popleft()()

        if message.epoch != process.epoch:
            return
        step = codec.decode_step(message)
        check_step(step, process.bounds)
        try:
            output = process.stage.run(step, meanwhile)
        except Crash:
            self._kill(process, restart=True)
            return
        if isinstance(output, StepResult):
            result = codec.decode_result(codec.encode_result(output))
            self._tell(process, partial(self.control.on_result, result))
        elif output and process.link_up:
            arrive = partial(self._compute, self.processes[process.next], self._run)
            self._post(("hop", process.worker), partial(arrive, codec.encode_step(output)))
