"""The workers that no plan uses. They give up their stage, and get ready to take any other."""

from collections.abc import Iterable

from ftcluster.shards import Role
from ftcoord.engine.layout import Worker, capacities_of
from ftcoord.engine.orders import Orders
from ftcoord.engine.placement import Placer
from ftcoord.engine.plans import Plans
from ftcoord.engine.roster import Roster


class Spares:
    def __init__(self, placer: Placer, plans: Plans, roster: Roster, orders: Orders) -> None:
        self._placer, self._plans, self._roster, self._orders = placer, plans, roster, orders
        self._warm: dict[Worker, bool] = {}  # whether each was told to load the model

    def release(self, workers: Iterable[Worker]) -> None:
        for worker in workers:
            if worker.holds and worker not in self._plans and worker not in self._roster.settling:
                worker.holds = None
                self._plans.caches.release(worker)
                self._orders.release(worker)

    def warm(self) -> None:
        """Each fetches the whole model, and loads it too if there is room."""
        spares = [w for w in self._roster.healthy if not (w.holds or w in self._plans)]
        shares = capacities_of(list(self._roster.workers)) if spares else {}
        whole = self._placer.weight_bytes(Role(range(self._placer.layers)))
        before, self._warm = self._warm, {}
        for worker in spares:
            # Ranks hold different slices, and nobody knows which one a spare will replace.
            load = self._placer.ranks == 1 and whole <= shares[worker].memory_bytes
            load = load and whole <= self._left_on_device(worker, whole)
            self._warm[worker] = load
            if before.get(worker) != load:
                self._orders.warm(worker, load=load)

    def _left_on_device(self, spare: Worker, whole: int) -> int:
        """A plan from before a spare joined may count on all of a device that they share."""
        device, left = spare.shared_memory, spare.capacity.memory_bytes
        if device:
            plans = (plan for plan in self._plans if plan.wanted)
            left -= sum(plan.bytes_on(device, self._placer, full=True) for plan in plans)
            left -= whole * sum(load for w, load in self._warm.items() if w.shared_memory == device)
        return left
