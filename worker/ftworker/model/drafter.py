"""A draft model on this worker's device: its weights, its windows' cache, and its corrections."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ftcluster.drafts import DRAFT_READ_TOKENS, draft_cache
from ftcluster.errors import UserError
from ftcluster.shards import Role
from ftcluster.steps import Row, SampledToken
from ftops.ops import Ops
from ftworker.history import History
from ftworker.model.corrections import Corrections
from ftworker.model.decoder import Decoder
from ftworker.model.description import Model
from ftworker.model.loader import Loader
from ftworker.model.runner import Alone, Runner
from ftworker.model.sampler import Target
from ftworker.model.transfers import transfers_for
from ftworker.speculation import DraftModel
from ftworker.weights import WeightStore

_UNKNOWN_ID = -1e4  # the logit of an id that only the model has. Errors must stay finite.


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
        sizes = draft.spec.stream_size, self._width
        self._corrections = [
            Corrections(ops, transfers_for(ops), *sizes) for _ in range(self._cache.windows)
        ]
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

    def start(self, share_prefixes: bool) -> DraftModel:
        """Empty windows, for a new plan's sequences."""
        for corrections in self._corrections:
            corrections.sequence = None
        return DraftModel(self, self._cache, self._spec.vocab_size, share_prefixes)

    def predict(self, rows: list[Row], histories: list[History]) -> list[SampledToken]:
        self._progressed()
        owners = {row.sequence: self._corrections_of(row) for row in rows}

        def adjust(logits: Tensor, states: Tensor, targets: list[Target]) -> Tensor:
            if padding := self._width - self._spec.vocab_size:
                logits = pad(logits, (0, padding), value=_UNKNOWN_ID)
            each = zip(targets, _rows(logits), _rows(states), strict=True)
            corrected = [
                owners[target.sequence].apply(own, state, target.position)
                for target, own, state in each
            ]
            return torch.cat(corrected) if corrected[1:] else corrected[0]

        return self._runner.predict(rows, histories, adjust)

    def learn(self, logits: Tensor, targets: list[Target]) -> None:
        """Take note of the model's logits."""
        for corrections in self._corrections:
            own = [i for i, each in enumerate(targets) if each.sequence == corrections.sequence]
            if own:
                corrections.learn({targets[i].position: logits[i : i + 1] for i in own})

    def _corrections_of(self, row: Row) -> Corrections:
        corrections = self._corrections[row.blocks[0] // self._cache.window_blocks]
        if corrections.sequence != row.sequence:
            corrections.begin(row.sequence)
        return corrections


def _rows(tensor: Tensor) -> Sequence[Tensor]:
    """A call of torch's takes a two-hundredth of a draft's pass, so one row is left as it is."""
    return tensor.split(1) if len(tensor) > 1 else [tensor]
