"""The threads round the store: those that fetch blocks, and those that answer other workers."""

import logging
import threading
from collections.abc import Callable

import numpy as np

from ftcluster.kv import decode_fetch
from ftcluster.spec import ModelSpec
from ftcluster.v1 import cluster_pb2 as wire
from ftops.ops import Ops
from ftworker.kv.memory import Memory
from ftworker.kv.store import Arrival, KvStore
from ftworker.kv.transfer import receive_pieces, send_pieces
from ftworker.links import Connection, Dialer
from ftworker.links.dialer import describe

log = logging.getLogger(__name__)

Answer = Callable[[wire.WorkerMessage], None]


class Keeper:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._store: KvStore | None = None
        self._lock = threading.Lock()
        self._complaints: dict[str, str] = {}  # by source, so that a retry logs nothing new
        self.bytes_received = 0
        self.catalog = wire.Catalog()  # of the blocks that its last stage has left in the store

    @property
    def store(self) -> KvStore:
        assert self._store is not None
        return self._store

    @property
    def mirror_bytes(self) -> int:
        store = self._store
        return store.copy_bytes if store else 0

    def open(self, spec: ModelSpec, *, keep_blocks: bool) -> None:
        if not (keep_blocks and self._store):
            self._store, self.catalog = KvStore(Memory(self._ops, spec)), wire.Catalog()

    def release(self) -> None:
        self.catalog = wire.Catalog()
        if self._store:
            self._store.release()

    def close(self, catalog: wire.Catalog) -> None:
        """A membership has ended. The next coordinator can use only the blocks of this catalog."""
        self.catalog = catalog
        if not catalog.blocks:
            self._store = None
            return
        generations = np.zeros(1 + max(catalog.blocks), np.int64)
        generations[list(catalog.blocks)] = list(catalog.generations)
        self.store.seal(catalog.epoch, generations)
        self.store.forget_copies()

    def fetch(self, order: wire.Fetch, dialer: Dialer, answer: Answer) -> None:
        arrival = self.store.expect(decode_fetch(order))
        arguments = order, dialer, arrival, answer
        threading.Thread(target=self._fetch, args=arguments, name="fetch", daemon=True).start()

    def serve(self, connection: Connection) -> None:
        fetch = decode_fetch(wire.Fetch.FromString(connection.receive().head))
        if (store := self._store) is None:
            raise ValueError("it has left the cluster")
        store.memory.enter_thread()
        send_pieces(connection, fetch, store.read(fetch))

    def _fetch(self, order: wire.Fetch, dialer: Dialer, arrival: Arrival, answer: Answer) -> None:
        source, cause = order.source.name, ""
        try:
            arrival.memory.enter_thread()
            for piece in receive_pieces(dialer, order, arrival.fetch):
                arrival.write(piece)
                with self._lock:
                    self.bytes_received += piece.blocks.nbytes
        except OSError as error:
            cause = describe(error)
        except Exception as error:  # as a rule, no room. The coordinator must hear of any end.
            cause = str(error).partition("\n")[0] or type(error).__name__
        if cause and cause != self._complaints.get(source):
            harm = "any that a new plan lacks will be computed again"
            log.warning("could not copy KV blocks from %s (%s); %s", source, cause, harm)
        self._complaints[source] = cause
        answer(wire.WorkerMessage(fetched=wire.Fetched(id=order.id, failed=bool(cause))))
