"""The compute thread. It loads stages and runs steps, strictly in the order they arrived."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

import torch

from ftcluster import codec, kv, linux
from ftcluster.matching import STACK_BYTES, Vocabulary
from ftcluster.shards import Role
from ftcluster.steps import Step, StepResult, Stop
from ftcluster.v1 import cluster_pb2 as wire
from ftops.check import check
from ftops.ops import Ops
from ftworker.grammars import Grammars
from ftworker.hops import Link
from ftworker.kv.catalog import Catalog
from ftworker.kv.store import StageBlocks
from ftworker.links import Dialer
from ftworker.model.decoder import Decoder
from ftworker.model.description import Model
from ftworker.model.drafter import Drafter
from ftworker.model.loader import Loader
from ftworker.model.runner import Alone, Runner
from ftworker.ranks import RanksLost, make_group
from ftworker.speculation import Speculator
from ftworker.stage import Counters, Stage
from ftworker.validation import Bounds, check_step
from ftworker.weights import WeightStore

log = logging.getLogger(__name__)


class Coordinator(Protocol):
    """The membership under which a stage was assigned."""

    dialer: Dialer
    own_host: str

    def send(self, message: wire.WorkerMessage | StepResult) -> None: ...
    def fail(self, error: Exception) -> None: ...


class Superseded(Exception):
    """A newer plan has made this work pointless."""


class LoadedStage:
    """All that a worker has for one epoch, except its weights."""

    def __init__(
        self, coordinator: Coordinator, order: wire.Assign, kept: StageBlocks, device: torch.device
    ) -> None:
        self.coordinator, self.order, self.epoch = coordinator, order, order.prepared.epoch
        self.role = codec.decode_role(order.prepared.role)
        self.kept, self.catalog = kept, Catalog(self.epoch, order.replica)
        self.group = make_group(self.role, device) if self.role.ranks > 1 else None
        self.stage: Stage | None = None  # with `bounds`, set once it is loaded
        self.bounds: Bounds | None = None
        self.next: Link | None = None
        self.followers: list[Link] = []
        self.expected_step = 0
        self.closed = False

    def share(self, step: Step) -> None:
        for link in self.followers:
            link.send(step)

    def report_link(self, peer: str, cause: str) -> None:
        if not self.closed:
            failure = wire.LinkFailed(epoch=self.epoch, peer=peer, cause=cause)
            self.coordinator.send(wire.WorkerMessage(link_failed=failure))

    def close(self) -> None:
        """Skip the steps that are queued, and end any wait for the other ranks."""
        if not self.closed:
            self.closed = True
            if self.group:
                self.group.close()

    def free(self) -> None:
        for link in filter(None, [self.next, *self.followers]):
            link.close()
        self.stage, self.kept = None, StageBlocks({})
        if self.group:
            self.group.release()
        torch.cuda.empty_cache()  # another worker on this card may need what the KV cache took


class Executor:
    def __init__(self, ops: Ops, weights: WeightStore) -> None:
        self._ops, self._weights = ops, weights
        self.counters = Counters()
        self.loaded: LoadedStage | None = None
        self.holds: tuple[str, Role] | None = None  # a model's id, and what is loaded of it
        self.load_progress = 0.0
        self.computing = False
        self.progress = 0  # grows for as long as a step is not stuck
        self._decoder: Decoder | None = None
        self._decoder_for = "", 0, 0  # a model's id, a rank, and the number of ranks
        self._drafter: Drafter | None = None
        self._grammars: tuple[bytes, Grammars] | None = None  # on the last stage, by vocabulary
        threading.stack_size(STACK_BYTES)
        self._compiler = ThreadPoolExecutor(4, "grammars", initializer=partial(os.nice, 5))
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="compute", daemon=True).start()

    def assign(
        self, coordinator: Coordinator, model: Model, order: wire.Assign, kept: StageBlocks
    ) -> None:
        self.end_epoch()
        loaded = self.loaded = LoadedStage(coordinator, order, kept, self._ops.device)
        self._tasks.put(partial(self._attempt, loaded, partial(self._load, loaded, model)))

    def restore(self, epoch: int, generations: kv.Integers) -> None:
        def restore(loaded: LoadedStage) -> None:
            kept = loaded.kept.restore(epoch, generations)
            restored = wire.Restored(epoch=epoch, kept=kept.tobytes())
            loaded.coordinator.send(wire.WorkerMessage(restored=restored))

        if (loaded := self.loaded) and loaded.epoch == epoch:
            self._tasks.put(partial(self._attempt, loaded, partial(restore, loaded)))

    def warm(self, model: Model, report: Callable[[float], None]) -> None:
        """Load every layer, as a spare that may replace any stage. `report` may end that."""

        def load() -> None:
            try:
                report(0)
                self._load_weights(model, model.whole, report)
                log.info("loaded the whole model, to replace any stage at once")
            except Superseded:
                pass
            except Exception as error:
                log.warning("this spare cannot keep the model loaded: %s", error)
                self._unload()

        self._tasks.put(load)

    def end_epoch(self) -> None:
        """End the epoch: its queued steps are skipped, and the weights stay."""
        loaded, self.loaded = self.loaded, None
        if loaded:
            loaded.close()
            self._tasks.put(loaded.free)

    def release(self) -> None:
        """Become a spare."""
        self.end_epoch()
        self._tasks.put(self._unload)

    def receive(self, message: wire.Step, payload: bytes | memoryview = b"") -> None:
        """Queue a step, from any thread. One of another epoch is a straggler, and is discarded."""
        loaded = self.loaded
        if loaded is None or loaded.bounds is None or loaded.epoch != message.epoch:
            return
        step = codec.decode_step(message, payload)
        check_step(step, loaded.bounds)
        if step.number != loaded.expected_step:
            raise codec.MalformedStep(f"step {step.number} came in place of {loaded.expected_step}")
        loaded.expected_step += 1
        self._tasks.put(partial(self._attempt, loaded, partial(self._run, loaded, step)))

    def stop(self, stop: Stop) -> None:
        if (loaded := self.loaded) and loaded.epoch == stop.epoch and (stage := loaded.stage):
            stage.stop(stop)

    def precompile(self, grammar: str, done: Callable[[], None]) -> None:
        """Compile a grammar beside the steps, so that none has to wait for it."""

        def compile_it() -> None:
            try:
                if held := self._grammars:
                    held[1].start(grammar)
            finally:
                done()

        self._compiler.submit(compile_it)

    def is_sound(self, timeout_s: float) -> bool:
        """Whether the compute thread still answers, and its kernels are still right."""
        verdict: queue.SimpleQueue[bool] = queue.SimpleQueue()

        def examine() -> None:
            try:
                check(self._ops)
            except Exception:
                log.exception("the device failed its check")
                verdict.put(False)
            else:
                verdict.put(True)

        self._tasks.put(examine)
        try:
            return verdict.get(timeout=timeout_s)
        except queue.Empty:
            return False

    def _work(self) -> None:
        if self._ops.device.type == "cuda":
            torch.cuda.set_device(self._ops.device)
        while True:
            self._tasks.get()()

    def _attempt(self, loaded: LoadedStage, task: Callable[[], None]) -> None:
        try:
            if not loaded.closed:
                task()
        except Superseded:
            pass
        except RanksLost as error:
            name = loaded.coordinator.dialer.name
            loaded.report_link("", f"{name} lost touch with the other ranks of its stage: {error}")
        except Exception as error:
            if not loaded.closed:
                loaded.coordinator.fail(error)
        finally:
            self.computing = False

    def _load(self, loaded: LoadedStage, model: Model) -> None:
        role, order, coordinator = loaded.role, loaded.order, loaded.coordinator

        def report(share: float) -> None:
            self.load_progress = (1 + share) / 2  # fetching was the first half
            if loaded.closed:
                raise Superseded

        began = time.perf_counter()
        generations = kv.integers(order.generations) if order.HasField("generations") else None
        loaded.kept.reopen(order.blocks, generations)
        if self._drafter and not self._drafter.suits(model, role, order.step_rows):
            self._drafter = None
        self.holds = model.id, role
        decoder = self._load_weights(model, role, report)
        grammars = self._grammars_of(model if decoder.head else None)
        speculator = self._speculator(model, role, order) if decoder.head else None
        linux.return_freed_memory()

        if loaded.group:
            rendezvous = coordinator.dialer.resolve(order.rendezvous)
            loaded.group.connect(rendezvous, coordinator.own_host, loaded.epoch)
        limits = "step_tokens", "step_rows", "max_context", "slots"
        sizes = {key: getattr(order, key) for key in limits}
        runner = Runner(
            decoder,
            blocks=order.blocks,
            ranks=loaded.group or Alone(),
            kept=loaded.kept,
            progressed=self._progressed,
            observer=self._drafter.learn if self._drafter else None,
            **sizes,
        )
        link = partial(Link, coordinator.dialer, counters=self.counters, failed=loaded.report_link)
        loaded.next = link(order.prepared.next) if order.prepared.HasField("next") else None
        loaded.followers = [link(peer) for peer in order.prepared.followers]
        loaded.stage = Stage(
            runner,
            self.counters,
            last=decoder.head is not None,
            grammars=grammars,
            speculator=speculator,
            not_finite=lambda: runner.not_finite,
        )
        takes_activations = role.rank == 0 and role.layers.start > 0
        loaded.bounds = Bounds(
            model.spec, runner.blocks, takes_activations=takes_activations, **sizes
        )
        first, last, took = role.layers[0], role.layers[-1], time.perf_counter() - began
        log.info("took up layers %d-%d in %.1f s", first, last, took)
        assigned = wire.Assigned(epoch=loaded.epoch, blocks=runner.blocks)
        coordinator.send(wire.WorkerMessage(assigned=assigned))

    def _load_weights(self, model: Model, role: Role, report: Callable[[float], None]) -> Decoder:
        wanted = model.id, role.rank, role.ranks
        if self._decoder is None or self._decoder_for != wanted:
            self._decoder, self._decoder_for = Decoder(self._ops, model.spec), wanted
            linux.return_freed_memory()
            torch.cuda.empty_cache()
        read = partial(self._weights.read, model.manifest)
        self._decoder.load(Loader(self._ops, model.spec, role, read), report)
        return self._decoder

    def _speculator(self, model: Model, role: Role, order: wire.Assign) -> Speculator:
        if model.draft and not self._drafter:
            rows = order.step_rows
            self._drafter = Drafter(self._ops, model, self._weights, rows, self._progressed)
        draft = self._drafter.start(order.prefix_cache) if self._drafter else None
        return Speculator(time.perf_counter, draft, len(role.layers) / len(model.spec.layers))

    def _grammars_of(self, model: Model | None) -> Grammars | None:
        """What is compiled outlives a plan, for as long as this stage samples that vocabulary."""
        if not (model and model.vocabulary):
            self._grammars = None
            return None
        if not (self._grammars and self._grammars[0] == model.vocabulary):
            grammars = Grammars(Vocabulary.decode(model.vocabulary), time.thread_time)
            self._grammars = model.vocabulary, grammars
        return self._grammars[1]

    def _unload(self) -> None:
        self._decoder = self._drafter = self._grammars = self.holds = None
        self.load_progress = 0.0
        linux.return_freed_memory()
        torch.cuda.empty_cache()

    def _run(self, loaded: LoadedStage, step: Step) -> None:
        assert loaded.stage is not None
        if not loaded.catalog.begin(step):
            return
        self.progress += 1
        self.computing, began = True, time.perf_counter()
        if loaded.role.rank == 0:
            output = loaded.stage.run(step, loaded.share)
        else:
            output = loaded.stage.execute(step)
        self.counters.busy_s += time.perf_counter() - began
        if loaded.closed:
            return  # closing aborts NCCL, whose collectives then end with wrong sums and no error
        loaded.catalog.finish(step)
        if isinstance(output, StepResult):
            loaded.coordinator.send(output)
        elif loaded.next:
            loaded.next.send(output)

    def _progressed(self) -> None:
        self.progress += 1
