"""A control whose workers say only what a test tells them to, and whose orders are lines of text.

Its timeouts are 1 s for a failure and 100 s for a recovery. A worker loads all 8 layers in ROOMY.
Orders about KV blocks are no lines, and are answered along with `assign`.
"""

from functools import partial

from ftcluster.shards import Role
from ftcluster.steps import SampledToken, StepResult
from ftcoord.engine.control import Control, Timeouts
from ftcoord.engine.deadlines import Pulse
from ftcoord.engine.engine import Engine, Policy
from ftcoord.engine.layout import Worker
from ftcoord.engine.placement import Capacity
from ftcoord.engine.replica_policy import ReplicaPolicy
from ftcoord.engine.request import Request
from ftcoord.engine.routes import Mirroring
from ftcoord.errors import RequestError
from tests.engine.symbolic import LAYERS, make_placer, make_spec

ROOMY = 1 << 30


class Heard:
    def __init__(self):
        self.tokens, self.finished, self.cached, self.error = 0, 0, 0, None

    def __call__(self, update):
        if isinstance(update, RequestError):
            self.error = update
        else:
            self.tokens += len(update.sampled)
            self.finished += update.finish is not None
            self.cached += update.cached_tokens


class Script:
    def __init__(
        self,
        workers="",
        *,
        stages=1,
        replicas=1,
        ranks=1,
        max_running=8,
        kv_mirror=False,
        **settings,
    ):
        self.placer = make_placer(make_spec(heads=ranks), ranks=ranks, **settings)
        self.engine = Engine(Policy(max_running, 4, True, False), self.placer.context)
        policy = ReplicaPolicy(self.placer, stages, replicas, join_command="JOIN")
        self.workers, self.lines, self.events, self.now, self.computed = {}, [], [], 0.0, 0
        self._owed, self._steps, self.real_blocks = [], [], {}
        self.control = Control(
            self.engine, policy, self, Timeouts(1, 100), 1, self.events.append, Mirroring(kv_mirror)
        )
        for name in workers:
            self.join(name)
        if workers:
            self.wait(1)
            self.answer()
            self.said()

    def said(self):
        """The orders since the last call."""
        self.control.flush()
        lines, self.lines = self.lines, []
        return lines

    def serving(self):
        plans = sorted(self.control.plans, key=lambda plan: plan.replica)
        return ["".join(a.worker.name for a in p.layout.assignments()) for p in plans if p.serving]

    def memory_for(self, blocks, layers=range(LAYERS)):
        return self.placer.weight_bytes(Role(layers)) + self.placer.kv_bytes(layers, blocks)

    def join(self, name, memory=ROOMY, speed=1e6, **fields):
        self.workers[name] = Worker(
            name, Capacity(memory, speed, speed), host_bytes=ROOMY, **fields
        )
        self.control.joined(self.workers[name])

    def lose(self, name, *, crashed=True):
        self.control.lost(self.workers[name], "gone", crashed=crashed)

    def leave(self, name, *, insist):
        self.control.drain(self.workers[name], insist=insist)

    def pulse(self, name, **fields):
        self.control.heard(self.workers[name], Pulse(**fields))

    def wait(self, seconds):
        for _ in range(round(2 * seconds)):
            self.now += 0.5
            self.control.tick(self.now)
            self.control.flush()

    def submit(self, prompt=10, new_tokens=5, call=None, **fields):
        prompt = [1] * prompt if isinstance(prompt, int) else prompt
        heard = Heard()
        self.engine.submit(Request("", prompt, new_tokens, **fields), heard, call)
        self.control.flush()
        return heard

    def answer(self, *, but=(), kinds=("prepare", "assign", "probe")):
        """Let the workers answer these kinds of order, and any that follow from that."""
        self.control.flush()
        while True:
            if due := [o for o in self._owed if o[0] in kinds and o[1].name not in but]:
                self._owed.remove(due[0])
                due[0][2]()
                self.control.flush()
            elif "assign" in kinds and self.engine.paused and self._steps:
                self.compute(most=1)
            else:
                return

    def compute(self, most=10_000):
        """Answer so many steps."""
        self.control.flush()
        while self._steps and most:
            step, most = self._steps.pop(0), most - 1
            if step.epoch in self.engine.schedulers:
                self.computed += sum(len(row.tokens) for row in step.rows)
            sampled = {row.sequence: [SampledToken(2, 0.0)] * row.samples for row in step.rows}
            self.control.on_result(StepResult(step.epoch, step.number, sampled))
            self.control.flush()

    def prepare(self, plan, assignment):
        worker = assignment.worker
        self._owe("prepare", worker, lambda: self.control.prepared(worker, plan.epoch))

    def assign(self, plan, assignment):
        worker, control = assignment.worker, self.control
        most = self.real_blocks.get(worker.name, plan.blocks)
        self._owe(
            "assign", worker, lambda: control.assigned(worker, plan.epoch, min(plan.blocks, most))
        )

    def step(self, worker, step):
        if step.number:
            self._steps.append(step)
        else:
            self._owe(
                "probe", worker, lambda: self.control.on_result(StepResult(step.epoch, 0, {}))
            )

    def stop(self, workers, stop):
        pass

    def release(self, worker):
        self.lines.append(f"release {worker.name}")

    def warm(self, worker, *, load):
        self.lines.append(f"warm {worker.name}" + " and load" * load)

    def fetch(self, worker, source, fetch):
        self._owed.append(("assign", worker, lambda: self.control.fetched(fetch.id, failed=False)))

    def forget(self, *_):
        pass

    def seal(self, *_):
        pass

    def restore(self, workers, epoch, generations):
        for worker in workers:
            answer = partial(self.control.restored, worker, epoch, generations > 0)
            self._owed.append(("assign", worker, answer))

    def dismiss(self, worker):
        self.lines.append(f"dismiss {worker.name}")

    def expel(self, worker, cause):
        self.lines.append(f"expel {worker.name}: {cause}")

    def refuse_drain(self, worker, cause):
        self.lines.append(f"refuse {cause}")

    def _owe(self, kind, worker, answer):
        self.lines.append(f"{kind} {worker.name}")
        self._owed.append((kind, worker, answer))
