"""What the `stages` key asks of one pipeline: a demand until the cluster serves, then a wish."""

import bisect
import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Literal, Protocol

from ftcluster.errors import UserError
from ftcoord.engine.layout import (
    Capacities,
    Layout,
    Linked,
    Worker,
    as_written,
    choose,
    connected,
)
from ftcoord.engine.placement import DoesNotFit, Placer

# Measured speeds are noisy. Within this factor workers are equals, and so are pipelines.
_NOISE = 1.05


class Written(Protocol):
    """One stage of a manual split."""

    @property
    def workers(self) -> Sequence[str]: ...
    @property
    def layers(self) -> int: ...


Stages = Literal["auto"] | int | Sequence[Written]


class StagePolicy:
    """With `auto`, a `compact` pipeline takes workers only for room, and not for speed."""

    def __init__(self, placer: Placer, stages: Stages, *, compact: bool) -> None:
        self.placer, self.stages, self._compact = placer, stages, compact
        if isinstance(stages, int):
            _check_count(placer, stages)
            self.fewest = self.most = stages
        elif stages == "auto":
            self.fewest, self.most = 1, len(placer.cuts) - 1
        else:
            _check_written(placer, stages)
            self.fewest = self.most = len(stages)

    def choose(
        self, workers: Sequence[Worker], capacities: Capacities, linked: Linked, *, strict: bool
    ) -> Layout:
        if self.stages == "auto":
            return self._automatic(workers, capacities, linked)
        if not isinstance(self.stages, int):
            try:
                return self._as_written(self.stages, workers, capacities, linked)
            except DoesNotFit:
                if strict:
                    raise
        fewest = self.fewest if strict else 1
        return choose(self.placer, workers, capacities, linked, fewest, self.most)

    def missing(self, workers: Sequence[Worker]) -> list[str]:
        """The workers of a manual split that are not among these."""
        if isinstance(self.stages, int | str):
            return []
        present = {worker.name for worker in workers}
        return [name for stage in self.stages for name in stage.workers if name not in present]

    def is_better(self, new: Layout, old: Layout) -> bool:
        """Whether a pipeline that works should give way."""
        if self._is_written(new):
            return not self._is_written(old)
        if self.stages != "auto":
            roomy = 2 * new.placement.context >= old.placement.context
            return roomy and len(new.groups) > len(old.groups)
        if new.placement.context != old.placement.context:
            return new.placement.context > old.placement.context
        return not self._compact and _NOISE * new.placement.slowness < old.placement.slowness

    def _automatic(
        self, workers: Sequence[Worker], capacities: Capacities, linked: Linked
    ) -> Layout:
        """The workers that make the pipeline faster, and as few more as give its context room."""
        placer, ranks = self.placer, self.placer.ranks
        most = min(self.most, len(workers) // ranks)
        if not most:
            raise DoesNotFit(f"a stage needs {ranks} workers")
        speeds = {worker: placer.speed(capacities[worker]) for worker in workers}
        slowest_ranks = sorted(workers, key=lambda worker: -speeds[worker])[ranks - 1 :: ranks]
        useful = 1
        if not self._compact:
            useful = placer.useful_stages([capacities[worker] for worker in slowest_ranks[:most]])
        fast = [w for w in workers if _NOISE * speeds[w] >= speeds[slowest_ranks[useful - 1]]]
        with suppress(DoesNotFit):
            layout = choose(placer, fast, capacities, linked, 1, useful)
            if layout.placement.context == placer.context:
                return layout

        @cache
        def context_of(count: int) -> int:
            try:
                return choose(placer, workers, capacities, linked, 1, count).placement.context
            except DoesNotFit:
                return 0

        counts = range(useful, most + 1)
        enough = bisect.bisect_left(counts, context_of(most), key=context_of)
        count = counts[enough] if context_of(most) else most
        return choose(placer, workers, capacities, linked, 1, count)

    def _as_written(
        self,
        stages: Sequence[Written],
        workers: Sequence[Worker],
        capacities: Capacities,
        linked: Linked,
    ) -> Layout:
        if missing := self.missing(workers):
            raise DoesNotFit(f"waiting for {', '.join(missing)}")
        named = {worker.name: worker for worker in workers}
        groups = [tuple(named[name] for name in stage.workers) for stage in stages]
        if not connected(groups, linked):
            raise DoesNotFit("the workers cannot all reach each other")
        return as_written(self.placer, capacities, groups, [stage.layers for stage in stages])

    def _is_written(self, layout: Layout) -> bool:
        if isinstance(self.stages, int | str):
            return False
        names = [[worker.name for worker in group] for group in layout.groups]
        stages = list(zip(names, map(len, layout.placement.layers), strict=True))
        return stages == [(list(stage.workers), stage.layers) for stage in self.stages]


def _check_count(placer: Placer, stages: int) -> None:
    if stages > placer.layers:
        raise UserError(f"stages: {stages} is more than the model's {placer.layers} layers")
    if stages > (most := len(placer.cuts) - 1):
        raise UserError(f"stages: layers that share a cache stay together, which leaves {most}")


def _check_written(placer: Placer, stages: Sequence[Written]) -> None:
    *cuts, total = itertools.accumulate(stage.layers for stage in stages)
    if total != placer.layers:
        raise UserError(f"stages: the layers add up to {total}, but the model has {placer.layers}")
    if parting := [cut for cut in cuts if cut not in placer.cuts]:
        earlier = max(cut for cut in placer.cuts if cut < parting[0])
        raise UserError(
            f"stages: a cut before layer {parting[0]} parts layers that share a cache; "
            f"keep those from {earlier} on together"
        )
