"""What the `replicas` key asks for: which workers form which pipelines. It is a pure function."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from ftcoord.engine.layout import (
    Capacities,
    Layout,
    Linked,
    Worker,
    as_written,
    capacities_of,
    connected,
)
from ftcoord.engine.placement import DoesNotFit, Placer
from ftcoord.engine.stage_policy import StagePolicy, Stages


class ReplicaPolicy:
    """`launched` is the number of workers that the coordinator starts, and so waits for."""

    def __init__(
        self,
        placer: Placer,
        stages: Stages,
        replicas: Literal["auto"] | int,
        *,
        launched: int = 0,
        join_command: str = "ftworker",
    ) -> None:
        self.placer, self.replicas = placer, replicas
        self._stages = StagePolicy(placer, stages, compact=replicas == "auto")
        self._launched, self._join_command = launched, join_command

    def waits_for_more(self, workers: int) -> bool:
        """Whether another worker that joins in a moment could change the layout."""
        return self._stages.stages == "auto" and workers != self._launched

    def choose(
        self, workers: Sequence[Worker], linked: Linked, current: Sequence[Layout], *, strict: bool
    ) -> list[Layout]:
        """Those of `current` that are whole stand, unless they can be bettered."""
        self._check_enough(workers, strict)
        choice = _Choice(self._stages, capacities_of(workers), linked, strict)
        wanted = len(workers) if self.replicas == "auto" else self.replicas
        layouts = _whole(current, workers, linked)[:wanted]

        if self.replicas == "auto" or self._stages.stages != "auto":  # short ones come first
            layouts = choice.improve(layouts, workers)

        # A new request must fit every replica, so a small one would shrink the context of all.
        context = max((layout.placement.context for layout in layouts), default=0) // 2
        if self.replicas == "auto":
            context = self.placer.context
        if new := choice.form(_spares(workers, layouts), wanted - len(layouts), context):
            layouts = [*map(choice.within_share, layouts), *new]
        if self.replicas != "auto" and self._stages.stages == "auto" and 0 < len(layouts) < wanted:
            layouts = max(layouts, choice.form(workers, wanted, context), key=len)

        if not layouts:
            layouts = [choice.pipeline(workers)]
        if strict and self.replicas != "auto" and len(layouts) < wanted:
            raise DoesNotFit(f"the workers hold {len(layouts)} of {wanted} replicas; {self._hint}")
        return choice.improve(layouts, workers)

    def advice(self, workers: Sequence[Worker], layouts: Sequence[Layout]) -> str:
        """What replicas would gain, where there is one pipeline and the model fits a worker."""
        if self.replicas != 1 or len(layouts) != 1 or len(workers) < 2 * self.placer.ranks:
            return ""
        single = _Choice(StagePolicy(self.placer, 1, compact=True), capacities_of(workers))
        replicas = single.form(workers, len(workers), self.placer.context)
        if len(replicas) < 2:
            return ""
        now = layouts[0].placement
        lone = now.token_s / min(layout.placement.token_s for layout in replicas)
        batch = now.step_s * sum(1 / layout.placement.step_s for layout in replicas)
        keys = "replicas: auto" + ("" if self._stages.stages in ("auto", 1) else ", stages: auto")
        return (
            f"the model fits one stage, so `{keys}` would make {len(replicas)} pipelines: about "
            f"{lone:.1f}x the speed for one stream and {batch:.1f}x for many, and no wait for a "
            "new plan when a worker is lost"
        )

    @property
    def _hint(self) -> str:
        return f"start a worker with: {self._join_command}"

    def _check_enough(self, workers: Sequence[Worker], strict: bool) -> None:
        needed = self.placer.ranks
        if strict:
            if missing := self._stages.missing(workers):
                raise DoesNotFit(f"waiting for {', '.join(missing)}; {self._hint} --name NAME")
            replicas = 1 if self.replicas == "auto" else self.replicas
            needed = max(needed * self._stages.fewest * replicas, self._launched)
        if len(workers) < needed:
            verb = "is" if len(workers) == 1 else "are"
            raise DoesNotFit(f"{len(workers)} of {needed} workers {verb} here; {self._hint}")


@dataclass(frozen=True)
class _Choice:
    stages: StagePolicy
    capacities: Capacities
    linked: Linked = lambda _, __: True
    strict: bool = False

    def pipeline(self, workers: Sequence[Worker]) -> Layout:
        return self.stages.choose(workers, self.capacities, self.linked, strict=self.strict)

    def form(self, workers: Sequence[Worker], most: int, context: int) -> list[Layout]:
        """Up to `most` pipelines with that context. Each gets all its stages, if any can."""
        size = self.stages.placer.ranks * self.stages.fewest
        best: list[Layout] = []
        most_that_fit = min(math.ceil(len(workers) / size), self._copies(workers, context))
        for count in range(min(most, most_that_fit), 0, -1):
            if len(best) < count and (count == 1 or count * size <= len(workers)):
                fitting = (self._fit(pool, context) for pool in self._deal(workers, count))
                best = max(best, list(filter(None, fitting)), key=len)
        if not best:
            return []
        return best + self.form(_spares(workers, best), most - len(best), context)

    def within_share(self, layout: Layout) -> Layout:
        """A new replica on the same device takes some of the memory of one that stands."""
        counts = [len(layers) for layers in layout.placement.layers]
        with suppress(DoesNotFit):
            placed = as_written(self.stages.placer, self.capacities, layout.groups, counts)
            if placed.placement.blocks < layout.placement.blocks:
                return placed
        return layout

    def improve(self, layouts: list[Layout], workers: Sequence[Worker]) -> list[Layout]:
        """Each change frees workers for another. Only the last is worth loading."""
        for _ in workers:
            better = self._offer(list(layouts), _spares(workers, layouts))
            if better == layouts:
                break
            layouts = better
        return layouts

    def _offer(self, layouts: list[Layout], spares: Sequence[Worker]) -> list[Layout]:
        """Offer the spares to the pipelines, the shortest first."""
        if not (layouts and spares):
            return layouts
        by_length = sorted(layouts, key=lambda layout: len(layout.groups))
        short = [layout for layout in by_length if len(layout.groups) < self.stages.most]
        takers = short or by_length
        for old, pool in zip(takers, self._deal(spares, len(takers)), strict=True):
            own = [worker for group in old.groups for worker in group]
            new = self._fit([*own, *pool], 0) if pool else None
            if new and self.stages.is_better(new, old):
                layouts[layouts.index(old)] = new
        return layouts

    def _copies(self, workers: Sequence[Worker], context: int) -> int:
        """How many pipelines their memory could hold at best. It spares most searches."""
        placer = self.stages.placer
        memory = sum(self.capacities[worker].memory_bytes for worker in workers)
        return memory // (placer.ranks * placer.least_bytes(context))

    def _fit(self, pool: Sequence[Worker], context: int) -> Layout | None:
        if self._copies(pool, context):
            with suppress(DoesNotFit):
                layout = self.pipeline(pool)
                return layout if layout.placement.context >= context else None
        return None

    def _deal(self, workers: Sequence[Worker], count: int) -> list[list[Worker]]:
        """Pools of about equal memory. Holders of the same layers part, and a host's ranks stay."""
        holders = {worker: worker.holds for worker in workers if worker.holds}
        by_role = sorted(holders, key=lambda w: (w.former_replica, w.host))
        by_role.sort(key=lambda w: (holders[w].layers.start, holders[w].rank))
        fresh = [worker for worker in workers if worker not in holders]
        fresh.sort(key=lambda worker: (-self.capacities[worker].memory_bytes, worker.host))
        fresh = _cards_in_turn(fresh)
        pools: list[list[Worker]] = [by_role[index::count] for index in range(count)]
        ranks = self.stages.placer.ranks
        while fresh:
            pool = min(pools, key=len)
            lacking = ranks - len(pool) % ranks
            pool += fresh[:lacking]
            del fresh[:lacking]
        return pools


def _cards_in_turn(workers: Sequence[Worker]) -> list[Worker]:
    """Each card's first worker, then each card's second: one card holds one rank of a stage."""
    seen: Counter[str] = Counter()
    turns = {}
    for worker in workers:
        turns[worker] = seen[worker.card]
        if worker.card:
            seen[worker.card] += 1
    return sorted(workers, key=lambda worker: turns[worker])


def _whole(layouts: Sequence[Layout], workers: Sequence[Worker], linked: Linked) -> list[Layout]:
    """Those that have all their workers and links. Of two that overlap, the first."""
    free, whole = set(workers), []
    for layout in layouts:
        if layout.workers <= free and connected(layout.groups, linked):
            free -= layout.workers
            whole.append(layout)
    return whole


def _spares(workers: Sequence[Worker], layouts: Sequence[Layout]) -> list[Worker]:
    return [worker for worker in workers if not any(worker in layout for layout in layouts)]
