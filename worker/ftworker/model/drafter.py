"""A draft model on this worker's device: its weights, and the cache for its windows."""

from collections.abc import Callable
from functools import partial

from ftcluster.drafts import DRAFT_READ_TOKENS, draft_cache
from ftcluster.errors import UserError
from ftcluster.shards import Role
from ftcluster.steps import Row, SampledToken
from ftops.ops import Ops
from ftworker.history import History
from ftworker.model.decoder import Decoder
from ftworker.model.description import Model
from ftworker.model.loader import Loader
from ftworker.model.runner import Alone, Runner
from ftworker.speculation import DraftModel
from ftworker.weights import WeightStore


class Drafter:
    """Outlives a plan, for as long as this worker samples `model`."""

    def __init__(
        self,
        ops: Ops,
        model: Model,
        weights: WeightStore,
        max_running: int,
        progressed: Callable[[], None],
    ) -> None:
        draft = model.draft
        assert draft is not None
        self._progressed = progressed
        self._made_for = model.id, draft.id, max_running
        self._spec, self._width = draft.spec, model.spec.vocab_size
        self._cache = draft_cache(draft.spec, max_running)
        decoder = Decoder(ops, draft.spec)
        decoder.load(Loader(ops, draft.spec, draft.whole, partial(weights.read, draft.manifest)))
        self._runner = Runner(
            decoder,
            blocks=self._cache.blocks,
            step_tokens=DRAFT_READ_TOKENS,
            step_rows=self._cache.windows,
            max_context=self._cache.tokens,
            ranks=Alone(),
        )
        if self._runner.blocks < self._cache.blocks:
            raise UserError(
                "there is no memory left for the draft model's cache: stop other programs on this "
                "GPU, give the worker a lower --memory, or remove draft_model"
            )

    def suits(self, model: Model, role: Role, max_running: int) -> bool:
        draft = model.draft_for(role)
        return draft is not None and self._made_for == (model.id, draft.id, max_running)

    def start(self) -> DraftModel:
        """Empty windows, for a new plan's sequences."""
        return DraftModel(self, self._cache, self._spec.vocab_size)

    def predict(self, rows: list[Row], histories: list[History]) -> list[SampledToken]:
        self._progressed()
        return self._runner.predict(rows, histories, self._width)
