"""Orders the copies of KV blocks, and tells a plan that waits for them when to go on.

It runs on ticks and on answers, a batch of blocks at a time, so it costs a step nothing.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ftcluster.kv import Fetch, Integers
from ftcluster.spec import BLOCK_TOKENS
from ftcoord.engine.caches import Cache, Part
from ftcoord.engine.engine import Engine
from ftcoord.engine.holding import Holding, Mask, best
from ftcoord.engine.layout import Worker
from ftcoord.engine.orders import Orders
from ftcoord.engine.plan import Phase, Plan
from ftcoord.engine.plans import Plans
from ftcoord.engine.roster import Roster
from ftcoord.engine.routes import Mirroring, Room, Route, choose_routes

_BATCH_BYTES = 64 << 20
# How often a mirror that has caught up looks for new blocks. However few it finds, a round costs
# about 0.3 ms of CPU for each layer.
_ROUND_S = 0.5
# The waits after a link's first failures. After one more it is given up, for failure_timeout_s.
_RETRIES_S = (0.1, 0.2, 0.4)
# While no step runs, the prefix cache is worth waiting for only so long.
_PREFIX_CACHE_S = 0.3
_NOTHING = Holding()


class Feed(NamedTuple):
    """What some layers have in common, so that one order serves them all."""

    replica: int
    rank: int
    source: Worker
    holder: Worker
    offered: Holding | None  # what the source has, unless that is everything
    held: Holding
    capacity: int
    is_move: bool


class _Batch(NamedTuple):
    feed: Feed
    layers: list[int]
    result: Holding  # once it has arrived
    is_full: bool


class _Blocks(NamedTuple):
    """A pool as it stands."""

    generations: Integers
    worth: Integers
    needed: Mask  # by requests that have begun

    def wanted(self, feed: Feed) -> Mask:
        return best(self.generations > 0, self.worth, feed.capacity)

    def lacking(self, feed: Feed) -> Mask:
        lacking = self.wanted(feed) & ~feed.held.has(self.generations)
        return lacking & feed.offered.has(self.generations) if feed.offered else lacking


class Copier:
    """`go_on` is to take a plan that has waited for copies into the phase that it names."""

    def __init__(
        self,
        engine: Engine,
        plans: Plans,
        roster: Roster,
        orders: Orders,
        mirroring: Mirroring,
        timeout_s: float,
        go_on: Callable[[Plan, Phase], None],
    ) -> None:
        self._engine, self._plans, self._roster, self._orders = engine, plans, roster, orders
        self._mirroring, self._timeout_s, self._go_on = mirroring, timeout_s, go_on
        self._caches = plans.caches
        self._routes: dict[Route, Room] = {}
        self._version = -1  # of the plans that the routes are for
        self._ids = itertools.count(1)
        self._batches: dict[int, _Batch] = {}  # that are on their way
        self._resting: dict[tuple[Worker, Worker], float] = {}  # after a failure: for how long
        self._failures = Counter[tuple[Worker, Worker]]()  # in a row
        self._round_s, self._due = 0.0, False

    def poll(self) -> None:
        plans = self._plans
        while self._version != plans.version or self._due or self._engine.paused:
            if self._version != plans.version:
                self._version = plans.version
                self._reroute()
            self._due = False
            self._park()
            blocks = {n: self._blocks_of(cache) for n, cache in self._caches}
            feeds = self._feeds()
            waiting = (plan for plan in plans if plan.copying)
            if done := next((p for p in waiting if self._may_go_on(p, feeds, blocks)), None):
                self._go_on(done, Phase(done.phase + 1))
                continue
            for feed, layers in feeds.items():
                self._fetch(feed, layers, blocks[feed.replica])
            return

    def begin_round(self) -> None:
        self._round_s, self._due = _ROUND_S, True

    def tick(self, elapsed_s: float) -> None:
        self._resting = {link: s - elapsed_s for link, s in self._resting.items() if s > elapsed_s}
        for _, cache in self._caches:
            cache.parked_s -= elapsed_s
        self._round_s -= elapsed_s
        if self._round_s <= 0:
            self.begin_round()
        for plan in self._plans:
            if plan.copying and plan.epoch in self._plans.by_epoch:
                plan.quiet_s += elapsed_s
                self._due = True
                if plan.quiet_s > self._timeout_s + self._replay_s(plan):
                    self._go_on(plan, Phase.ASSIGNING)

    def fetched(self, number: int, *, failed: bool) -> None:
        if (batch := self._batches.pop(number, None)) is None:
            return
        feed = batch.feed
        link = feed.source, feed.holder
        if failed:
            waits_s = _RETRIES_S[self._failures[link] :]
            self._resting[link] = waits_s[0] if waits_s else self._timeout_s
            self._failures[link] += 1
        else:
            del self._failures[link]
            for layer in batch.layers:
                holdings = self._caches[feed.replica].copies[Part(layer, feed.rank)]
                if holdings.get(feed.holder) is feed.held:
                    holdings[feed.holder] = batch.result
        if batch.is_full or not all(plan.serving for plan in self._plans):
            self._due = True

    def _reroute(self) -> None:
        """Follow a change of the plans."""
        roster, plans = self._roster, self._plans
        self._routes = choose_routes(plans, roster, self._mirroring)
        self._batches = {
            number: batch
            for number, batch in self._batches.items()
            if batch.feed.holder in roster.workers and batch.feed.source in roster.workers
        }
        for link in [link for link in self._failures if not roster.workers.keys() >= {*link}]:
            del self._failures[link]
        planned = {plan.replica for plan in plans}
        for replica, cache in self._caches:
            is_awaited = replica in planned or not self._engine.schedulers
            if not is_awaited or not cache.is_whole:
                cache.parked = []
            elif not cache.serving:
                continue
            self._drop_copies(replica, cache)

    def _drop_copies(self, replica: int, cache: Cache) -> None:
        """Those that have no route any more, or have outgrown their holder's room."""
        dropped = defaultdict(list)
        for part, holder in cache.holders():
            room = self._routes.get(Route(replica, part, holder))
            if room is None or cache.copies[part][holder].size > room.blocks:
                del cache.copies[part][holder]
                dropped[holder, part.rank].append(part.layer)
        for (holder, rank), layers in dropped.items():
            self._orders.forget(holder, replica, rank, layers)

    def _park(self) -> None:
        """A job waits for its blocks, unless another replica could have computed them by now."""
        for _, cache in self._caches:
            if cache.serving or cache.parked_s <= 0:
                cache.parked = []
        self._engine.park({job for _, cache in self._caches for job in cache.parked})

    def _feeds(self) -> dict[Feed, list[int]]:
        feeds = defaultdict(list)
        for (replica, part, holder), room in self._routes.items():
            cache = self._caches[replica]
            source, offered = cache.source(part, holder)
            if source and not self._is_given_up((source, holder)):
                held = cache.copies[part].get(holder, _NOTHING)
                feed = Feed(replica, part.rank, source, holder, offered, held, *room)
                feeds[feed].append(part.layer)
        return feeds

    def _is_given_up(self, link: tuple[Worker, Worker]) -> bool:
        return link in self._resting and self._failures[link] > len(_RETRIES_S)

    def _blocks_of(self, cache: Cache) -> _Blocks:
        """The blocks of the jobs that ran last are worth the most, so their number finds them."""
        generations, worth, count = cache.pool.generations(), cache.pool.worth(), cache.pool.used
        if not cache.serving and cache.pool.published:
            jobs = (job for state in self._engine.requests for job in state.jobs)
            count = sum(job.known.reached // BLOCK_TOKENS for job in jobs if not job.sequences)
        return _Blocks(generations, worth, best(generations > 0, worth, count))

    def _fetch(self, feed: Feed, layers: list[int], pool: _Blocks) -> None:
        if (feed.source, feed.holder) in self._resting:
            return
        if any(batch.feed.held is feed.held for batch in self._batches.values()):
            return  # the rows of the next batch depend on how this one ends
        most = math.ceil(_BATCH_BYTES / sum(self._caches.block_bytes[layer] for layer in layers))
        cache, lacking = self._caches[feed.replica], pool.lacking(feed)
        is_urgent = not cache.serving or cache.epoch in self._engine.paused
        if is_urgent and np.any(lacking & pool.needed):
            lacking &= pool.needed
        blocks = np.flatnonzero(best(lacking, pool.worth, most))
        if not len(blocks):
            return
        number = next(self._ids)
        result = feed.held.adding(blocks, pool.generations, pool.wanted(feed), feed.capacity)
        # A holding of its own lets the answer tell whether the copy was dropped meanwhile.
        feed = feed._replace(held=replace(feed.held))
        for layer in layers:
            cache.copies[Part(layer, feed.rank)][feed.holder] = feed.held
        self._batches[number] = _Batch(feed, layers, result, is_full=len(blocks) == most)
        fetch = Fetch(
            id=number,
            replica=feed.replica,
            layers=tuple(layers),
            rank=feed.rank,
            ranks=self._caches.ranks,
            epoch=cache.epoch,
            blocks=blocks,
            generations=pool.generations[blocks],
            rows=result.rows[blocks],
            capacity=cache.pool.total,
            urgent=is_urgent,
        )
        self._orders.fetch(feed.holder, feed.source, fetch)

    def _may_go_on(self, plan: Plan, feeds: Iterable[Feed], pools: dict[int, _Blocks]) -> bool:
        """To end a pipeline would also end the moves out of it, so their plans go on together."""
        ending = self._plans.predecessors(plan)
        replicas = {plan.replica, *(other.replica for other in ending)}
        heirs = [each for each in self._plans if each.replica in replicas and not each.committed]
        if any(heir.phase < Phase.COPYING for heir in heirs):
            return False
        is_paused, schedulers = plan.phase is Phase.GATHERING, self._engine.schedulers
        if is_paused and any(schedulers[p.epoch].in_flight for p in ending if p.serving):
            return False
        for heir, feed in itertools.product(heirs, feeds):
            if feed.replica == heir.replica and feed.is_move:
                pool = pools[feed.replica]
                lacking = pool.lacking(feed)
                if not is_paused:
                    lacking &= pool.generations <= heir.newest
                elif plan.quiet_s > _PREFIX_CACHE_S:
                    lacking &= pool.needed
                if lacking.any():
                    return False
        return True

    def _replay_s(self, plan: Plan) -> float:
        """Copying may take as long as it would to compute what it saves."""
        cache = self._caches[plan.replica]
        if not cache.serving:
            return cache.replay_s
        blocks = cache.pool.published if plan.phase is Phase.COPYING else cache.pool.used
        return plan.replay_s(blocks)
