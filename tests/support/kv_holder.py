"""A worker's KV store with a whole model on it, and a coordinator's few orders made by hand."""

from array import array

import numpy as np

from ftcluster.kv import Fetch
from ftcluster.sampling import Sampling
from ftcluster.shards import Role
from ftcluster.steps import Row, SequenceStart
from ftworker.history import History
from ftworker.kv.memory import Memory
from ftworker.kv.store import KvStore
from ftworker.model.runner import Alone, Runner
from tests.support.local_model import load_decoder

PROMPT = list(range(40, 75))  # two full blocks, and three more tokens
GENERATIONS = np.array([71, 72])


def by_block(blocks):
    """The generations of a pool in which the prompt's full blocks have these ids."""
    generations = np.zeros(max(blocks) + 1, np.int64)
    generations[blocks] = GENERATIONS
    return generations


def fetch_of(spec, blocks, *, epoch=1, rows=None, urgent=False):
    return Fetch(
        id=1,
        replica=0,
        layers=tuple(range(len(spec.layers))),
        rank=0,
        ranks=1,
        epoch=epoch,
        blocks=np.array(blocks),
        generations=GENERATIONS,
        rows=np.array(rows or blocks),
        capacity=max(blocks) + 1,
        urgent=urgent,
    )


class Holder:
    def __init__(self, checkpoint, ops, store=None):
        self.spec, self._role = checkpoint.spec, Role(range(len(checkpoint.spec.layers)))
        self.store = store or KvStore(Memory(ops, self.spec))
        self._decoder = load_decoder(checkpoint, ops, self._role)

    def serve(self, epoch, capacity, blocks=None):
        """Begin a plan that has the prompt under these ids. Return those that are here."""
        generations = by_block(blocks) if blocks else np.zeros(0, np.int64)
        kept, self._runner = self.store.take_up(0, self._role), None
        kept.reopen(capacity, generations)
        limits = {"step_tokens": 4, "step_rows": 1, "max_context": 48}
        self._runner = Runner(self._decoder, blocks=capacity, ranks=Alone(), kept=kept, **limits)
        return np.flatnonzero(kept.restore(epoch, generations)).tolist()

    def sample(self, blocks, start=0):
        """The token that follows the prompt, which is computed from `start` on."""
        tokens = array("i", PROMPT)
        row = Row(0, start, tokens[start:], array("i", [*blocks, 0]), samples=1)
        history = History(SequenceStart(0, tokens, len(tokens), Sampling()))
        return self._runner.sample([row], None, {0: history})[0]

    def copy_from(self, other, fetch):
        arrival = self.store.expect(fetch)
        for piece in other.store.read(fetch):
            arrival.write(piece)
