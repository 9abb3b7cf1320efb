"""What the `stages` key asks for. It is a demand until the cluster first serves, then a wish."""

import itertools
from collections.abc import Sequence
from typing import Literal, Protocol

from ftcluster.errors import UserError
from ftcoord.engine.layout import Layout, Linked, Worker, as_written, choose
from ftcoord.engine.placement import DoesNotFit, Placer


class Written(Protocol):
    """One stage of a manual split."""

    @property
    def workers(self) -> Sequence[str]: ...
    @property
    def layers(self) -> int: ...


class StagePolicy:
    """`launched` is the number of workers that the coordinator starts, and so waits for."""

    def __init__(
        self, placer: Placer, stages: Literal["auto"] | int | Sequence[Written], launched: int
    ) -> None:
        self.placer, self.stages, self.launched = placer, stages, launched
        if isinstance(stages, int):
            _check_count(placer, stages)
        elif stages != "auto":
            _check_written(placer, stages)

    def choose(self, workers: list[Worker], linked: Linked, *, strict: bool = True) -> Layout:
        placer, stages = self.placer, self.stages
        if stages == "auto":
            fewest, most = 1, len(placer.cuts) - 1
        elif isinstance(stages, int):
            fewest = most = stages
        else:
            fewest = most = len(stages)
            try:
                return self._as_written(stages, workers, linked)
            except DoesNotFit:
                if strict:
                    raise
        needed = max(fewest * placer.ranks, self.launched) if strict else placer.ranks
        if len(workers) < needed:
            raise DoesNotFit(f"waiting for workers: {len(workers)} of {needed} are here")
        return choose(placer, workers, linked, fewest if strict else 1, most)

    def _as_written(
        self, stages: Sequence[Written], workers: list[Worker], linked: Linked
    ) -> Layout:
        named = {worker.name: worker for worker in workers}
        if missing := [name for stage in stages for name in stage.workers if name not in named]:
            raise DoesNotFit(f"waiting for workers: {', '.join(missing)}")
        groups = [tuple(named[name] for name in stage.workers) for stage in stages]
        links = [*itertools.pairwise(group[0] for group in groups)]
        links += [(group[0], other) for group in groups for other in group[1:]]
        if not all(itertools.starmap(linked, links)):
            raise DoesNotFit("the workers cannot all reach each other")
        return as_written(self.placer, workers, groups, [stage.layers for stage in stages])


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
