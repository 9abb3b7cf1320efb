"""The real engine and control, with simulated clients, workers and faults, all from one seed.

python -m tests.engine.simulation [--schedules 100000] [--first 0]
"""

import argparse
import math
import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from ftcluster.sampling import Sampling
from ftcluster.shards import Role
from ftcluster.spec import BLOCK_TOKENS
from ftcoord.engine.control import Control, Timeouts
from ftcoord.engine.engine import Engine, Policy
from ftcoord.engine.jobs import Call
from ftcoord.engine.placement import Capacity
from ftcoord.engine.replica_policy import ReplicaPolicy
from ftcoord.engine.request import Request
from ftcoord.engine.routes import Mirroring
from ftcoord.errors import Internal, InvalidArgument, RequestError, ResourceExhausted
from tests.engine import symbolic
from tests.engine.fleet import Defect, Fleet
from tests.engine.symbolic import POISON

MOST_EVENTS, MOST_SECONDS = 300_000, 3000
TICK_S = 0.5
ROOMY = 1 << 30
FAULTS = ("kill", "restart", "shrink", "freeze", "add", "cut", "drain", "terminate", "defect")
# The pipelines that may be given up for a fault, and for a worker that fails again and again.
HALTS_FOR_A_FAULT, HALTS_FOR_A_DEFECT = 4, 16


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


class Settings(NamedTuple):
    blocks: int = 100
    max_running: int = 32
    prefix_cache: bool = True
    speculation: bool = True
    auto_stages: bool = False
    spares: int = 0
    kv_mirror: str | bool = "auto"
    host_bytes: int = ROOMY
    damage: float = 0


def random_settings(rng):
    return Settings(
        blocks=rng.choice([6, 8, 12, 40]),
        max_running=rng.choice([3, 5, 32]),
        prefix_cache=rng.random() < 0.7,
        speculation=rng.random() < 0.7,
        auto_stages=rng.random() < 0.5,
        spares=rng.choice([0, 0, 1]),
        kv_mirror=rng.choice(["auto", True, False]),
        host_bytes=rng.choice([ROOMY, ROOMY, 10_000]),  # the last holds copies of a few blocks
        damage=rng.choice([0, 0, 0.05]),
    )


@cache
def placer_of(model, blocks):
    spec = symbolic.MODELS[model]
    placer = symbolic.make_placer(
        spec,
        kv_cache_tokens=blocks * BLOCK_TOKENS,
        max_running=3 if spec.is_recurrent else 256,  # which bounds its slots
    )
    place, placer.least_context = cache(placer.place), 4 * BLOCK_TOKENS
    placer.place = lambda stages, held: place(tuple(stages), tuple(held))
    return placer


class Simulation:
    """`size` bounds the number of requests and of their tokens. `settings` replace random ones."""

    def __init__(
        self,
        seed,
        stages,
        *,
        replicas=1,
        faults=0,
        poison=False,
        model="plain",
        size=12,
        settings=None,
        **fleet,
    ):
        self.random = rng = random.Random(seed)
        self.faults_left, self.faults, self.poison, self.size = faults, Counter(), poison, size
        settings = settings or random_settings(rng)
        self.blocks, max_running = settings.blocks, settings.max_running
        self.placer = placer_of(model, self.blocks)
        spec = self.placer.spec
        shortcuts = [settings.prefix_cache, settings.speculation]
        shortcuts = [wanted and not spec.is_recurrent for wanted in shortcuts]
        self.fleet = Fleet(rng, spec, max_running, damage=settings.damage, **fleet)
        self.fleet.host_bytes = settings.host_bytes
        workers = stages * (2 if replicas == "auto" else replicas) + settings.spares
        policy = ReplicaPolicy(
            self.placer, "auto" if settings.auto_stages else stages, replicas, launched=workers
        )
        self._policies = Policy(max_running, 100, *shortcuts), policy, Mirroring(settings.kv_mirror)
        self.events = []
        self.start_coordinator(first_epoch=1)
        self.clients, self.ticked_at, self.ran_out_of_workers = [], 0.0, False
        self.stems = [[rng.randrange(POISON) for _ in range(60)] for _ in range(2)]
        for _ in range(workers):
            self.add_worker()

    def start_coordinator(self, first_epoch):
        policy, replicas, mirroring = self._policies
        self.engine = Engine(policy, self.placer.context)
        self.control = self.fleet.control = Control(
            self.engine,
            replicas,
            self.fleet,
            Timeouts(1, math.inf),
            first_epoch,
            self.events.append,
            mirroring,
        )

    def run(self):
        self.settle()
        self.first_pipelines, count = self._pipelines(), self.random.randint(1, self.size)
        calls = [Call(), None, None]
        for index in range(count):
            poisoned = self.poison and index == count // 2
            submit = partial(self._submit, poisoned, self.random.choice(calls))
            if self.random.random() < 0.2:
                self.fleet.later(self.random.uniform(0, 2), submit)
            else:
                self.fleet.post(("clients", None), submit)
        self.settle()
        self.check()
        return self

    def settle(self, until=lambda: False):
        fleet, control = self.fleet, self.control
        for _ in range(MOST_EVENTS):
            if self.random.random() < 0.05:  # requests here are over within a few ticks
                control.copier.begin_round()
            control.flush()
            if until():
                return
            if fleet.queues:
                fleet.move()
            elif self._is_at_rest():
                return
            else:
                fleet.now += TICK_S
                assert fleet.now < MOST_SECONDS, f"hang: {control.reason}"
            if fleet.now >= self.ticked_at + TICK_S:
                self.ticked_at = fleet.now
                fleet.tick()
                self._supervise()
            if self.faults_left and self.engine.requests:
                # Faults come in bunches, and most of all while a plan is on its way.
                calm = control.ready and all(p.serving for p in control.plans.by_epoch.values())
                if self.random.random() < (0.02 if calm else 0.1):
                    self.faults_left -= 1
                    self._disturb()
        raise AssertionError("livelock")

    def _is_at_rest(self):
        control, schedulers = self.control, self.engine.schedulers.values()
        settled = control.ready and all(plan.serving for plan in control.plans)
        busy = self.engine.requests or any(scheduler.in_flight for scheduler in schedulers)
        return self.fleet.is_still and settled and not (busy or control.roster.leaving)

    def _pipelines(self):
        return sum("ready: " in event for event in self.events)

    def check(self):
        for scheduler in self.engine.schedulers.values():
            scheduler.kv.pool.audit()
            assert not (scheduler.kv.slots and scheduler.kv.slots.used), "a slot leaked"
            assert scheduler.kv.pool.used == scheduler.running_sequences == 0
        assert self.engine.queued == 0
        for process in self.fleet.members():
            stage = process.stage
            if process.worker in self.control.plans:
                assert not (stage.live or stage.stopped or stage.histories), "a stage leaked"
            elif process.worker not in self.control.roster.settling and not process.hung:
                assert not process.epoch, "a spare kept its layers"
            share = Mirroring().share * process.worker.host_bytes
            assert process.store.copy_bytes <= share, "copies took more than their share"
        for client in self.clients:
            self._check_client(client)

        # Each pipeline that is given up wastes at most what its sequences had computed.
        defects = self.faults["defect"] + self.poison
        allowed = HALTS_FOR_A_FAULT * self.faults.total() + HALTS_FOR_A_DEFECT * defects
        assert self._pipelines() - self.first_pipelines <= allowed, "wasted work"

    def _check_client(self, client):
        request, error = client.request, client.error
        if error and "shrunk" in str(error):
            assert self.faults["shrink"] and self.control.failovers + self.ran_out_of_workers
        elif POISON in request.prompt:
            assert client.cancelled or isinstance(error, Internal)
        elif isinstance(error, ResourceExhausted):
            positions = len(request.prompt) + request.beam_width * (request.max_new_tokens + 32)
            blocks = 4 if self.faults["shrink"] else self.blocks
            assert request.beam_width > 1 and positions > blocks * BLOCK_TOKENS
        elif error:
            assert isinstance(error, Internal)
            assert len(set(client.state.victims)) > 1 or self.ran_out_of_workers, "unfair blame"
        elif not client.cancelled:
            assert client.finished == request.n
        if client.outputs:
            self._check_outputs(client)

    def _check_outputs(self, client):
        request = client.request
        if request.beam_width > 1:
            expected = symbolic.expected_beams(request)[: request.n]
        else:
            expected = [symbolic.expected_sample(request, index) for index in range(request.n)]
        if client.finished == request.n:
            assert [client.outputs[index] for index in range(request.n)] == expected
        for index, output in client.outputs.items():
            assert output == expected[index][: len(output)]
        if request.prompt_logprobs:
            states = [symbolic.state_of(request.prompt[:n]) for n in range(1, len(request.prompt))]
            pairs = zip(states, request.prompt[1:], strict=True)
            assert client.prompt_logprobs == [(t, symbolic.logprob(state, t)) for state, t in pairs]

    # Clients

    def _submit(self, poisoned, call):
        rng, context = self.random, self.engine.max_context
        prompt = rng.choice(self.stems)[: rng.randrange(min(60, context - 16))]
        prompt += [rng.randrange(POISON) for _ in range(rng.randint(1, 10))]
        width = rng.choice([1, 1, 1, 2, 3])
        request = Request(
            id="",
            prompt=[*prompt, POISON] if poisoned else prompt,
            max_new_tokens=rng.randint(1, min(5 * self.size, context - len(prompt) - 1)),
            sampling=Sampling(seed=rng.randrange(3)),
            end_ids=frozenset(rng.sample(range(POISON), rng.choice([0, 0, 1]))),
            prompt_logprobs=rng.random() < 0.2,
            n=rng.randint(1, width) if width > 1 else rng.choice([1, 1, 3]),
            beam_width=width,
        )
        client = Client(request)
        try:
            client.state = self.engine.submit(request, client.hear, call)
        except InvalidArgument:
            assert self.faults["shrink"] and width > 1, "only a lack of recurrent states refuses"
            return
        self.clients.append(client)
        if rng.random() < 0.3:
            queue = "cancel", id(client)
            for _ in range(rng.randrange(30)):
                self.fleet.post(queue, lambda: None)
            for _ in range(2):
                self.fleet.post(queue, partial(self._cancel, client))

    def _cancel(self, client):
        client.cancelled = client.finished < client.request.n and not client.error
        self.engine.cancel(client.state)

    # Faults

    def add_worker(self):
        # A slow worker makes for short steps, and so for prompts in many chunks.
        speed = self.random.choice([1e5, 1e6, 1e9])
        self.fleet.start(f"w{len(self.fleet.processes)}", Capacity(ROOMY, speed, speed))

    def _supervise(self):
        """Progress is promised only while a sound worker stays."""
        if not any(map(self._is_sound, self.fleet.processes.values())):
            self.add_worker()

    def _is_sound(self, process):
        worker = process.worker
        usable = process.alive and not process.leaving and worker.name not in self.fleet.defects
        return usable and worker.capacity.memory_bytes == ROOMY

    def _disturb(self):
        rng, fleet = self.random, self.fleet
        members, kind = fleet.members(), rng.choice(FAULTS)
        process = rng.choice(members) if members else None
        self.faults[kind] += 1
        if kind == "add" or process is None:
            self.add_worker()
        elif kind in ("kill", "restart"):
            fleet.kill(process, restart=kind == "restart")
        elif kind == "shrink":
            layers = range(rng.choice([3, symbolic.LAYERS]))
            memory = self.placer.weight_bytes(Role(layers)) + self.placer.kv_bytes(layers, 5, 8)
            capacity = process.worker.capacity._replace(memory_bytes=memory)
            fleet.kill(process, restart=True, capacity=capacity)
        elif kind == "freeze":
            fleet.freeze(process)
        elif kind == "cut" and process.next:
            fleet.cut(process, noticed=rng.random() < 0.5)
        elif kind in ("drain", "terminate"):
            process.leaving |= kind == "terminate"
            self.control.drain(process.worker, insist=kind == "terminate")
        elif kind == "defect":
            at, does = (
                rng.choice(["prepare", "load", "step"]),
                rng.choice(["hang", "freeze", "crash"]),
            )
            after = rng.randrange(8) if at == "step" else 0
            fleet.defects[process.worker.name] = Defect(at, does, after)
        sound = [p for p in fleet.members() if self._is_sound(p)]
        trusted = [p for p in sound if p.worker in self.control.roster.healthy]
        self.ran_out_of_workers |= not trusted


def schedule(seed):
    """A small simulation with every kind of fault, whose settings follow from the seed too."""
    rng = random.Random(f"settings {seed}")
    return Simulation(
        seed,
        stages=rng.choice([1, 1, 2, 2, 3, 4]),
        replicas=rng.choice([1, 1, 2, "auto"]),
        faults=rng.randint(1, 8),
        poison=rng.random() < 0.1,
        model=rng.choice(["plain", "plain", "recurrent", "long"]),
        size=rng.choice([3, 4, 6]),
        on_wire=rng.random() < 0.05,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    began, faults, failed = time.process_time(), Counter(), 0
    for seed in range(options.first, options.first + options.schedules):
        try:
            faults += schedule(seed).run().faults
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r}", flush=True)
    seconds = time.process_time() - began
    print(f"{failed} of {options.schedules} failed, in {seconds:.0f} s. Faults: {dict(faults)}")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
