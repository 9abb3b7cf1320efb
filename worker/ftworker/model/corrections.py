"""A draft model learns from its errors while a stream runs.

A step that checks guesses also shows how far the draft's logits were from the model's at each of
them, right or wrong. The draft tends to err in the same way wherever its state is alike, and more
so nearby. So its latest errors are kept, and those of its nearest neighbours are taken out of its
logits. Like any guess, this can only change how many tokens a step gives.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ftcluster.drafts import KEPT_ERRORS
from ftops.ops import Examples, Norm, Ops
from ftworker.model.transfers import Transfers

# An error's weight is exp(_SHARPNESS * cosine of the states) / distance in tokens, as a share of
# all. These were fitted on SmolLM2's chat answers, and a third more or less makes little odds.
_SHARPNESS, _FLOOR, _GAIN = 10, 0.05, 0.65


class Corrections:
    """Of one sequence at a time. Its tensors have one row, for one position."""

    def __init__(self, ops: Ops, transfers: Transfers, width: int, vocab_size: int) -> None:
        self._ops, self._transfers = ops, transfers
        unit = ops.constant(torch.full([width], math.sqrt(_SHARPNESS / width)))
        self._to_key = Norm(unit, None, 1e-6, rms=True)
        # Zeroed now, so that no stream waits for fresh pages.
        keys = torch.zeros(KEPT_ERRORS, width, device=ops.device)
        errors = torch.zeros(KEPT_ERRORS, vocab_size, device=ops.device)
        self._examples = Examples(keys, errors, _FLOOR, _GAIN)
        self._slots = list(zip(keys.split(1), errors.split(1), strict=True))

        self.sequence: int | None = None
        self._learnt = 0
        self._positions: list[int] = []  # of each slot that is in use
        self._unchecked: dict[int, tuple[Tensor, Tensor]] = {}  # by position: a key, and logits

    def begin(self, sequence: int) -> None:
        """Nothing of one sequence may show in another's timing, and no NaN in its guesses."""
        self._examples.keys.zero_()
        self._examples.values.zero_()
        self.sequence, self._learnt, self._positions, self._unchecked = sequence, 0, [], {}

    def apply(self, logits: Tensor, state: Tensor, position: int) -> Tensor:
        """Correct the draft's logits for the token at `position`."""
        key = self._ops.norm(state, self._to_key, torch.float32)
        self._unchecked[position] = key, logits
        if not self._positions:
            return logits
        nearness = [-math.log(abs(position - other) or 1) for other in self._positions]
        nearness += [-math.inf] * (KEPT_ERRORS - len(nearness))
        (priors,) = self._transfers.upload(np.array([nearness], np.float32))
        return self._ops.recall(logits, key, priors, self._examples)

    def learn(self, right: dict[int, Tensor]) -> None:
        """Take the model's own logits, by position, from the step after a round of guesses."""
        unchecked, self._unchecked = self._unchecked, {}
        for position in sorted(right.keys() & unchecked.keys()):
            key, logits = unchecked[position]
            slot = self._learnt % KEPT_ERRORS
            kept_key, error = self._slots[slot]
            kept_key.copy_(key)
            torch.sub(right[position], logits, out=error)
            self._positions[slot : slot + 1] = [position]
            self._learnt += 1
