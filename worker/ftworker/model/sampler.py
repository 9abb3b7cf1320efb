"""From the residual stream to sampled tokens. All work is queued first, and read back at once."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftcluster.steps import Candidate, SampledToken
from ftops.ops import Draws, Ops
from ftworker.history import History
from ftworker.model.transfers import Transfers

# Logits are large, so a long prompt that is being scored passes the head in pieces.
HEAD_ROWS = 256
# For each value of a mask's byte, what its eight tokens add to their scores.
_MASK_OFFSETS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class Target(NamedTuple):
    history: History
    position: int  # in the history, of the token to sample

    @property
    def sequence(self) -> int:
        return self.history.start.sequence


# From some rows of the residual stream, and what each is to sample, to their logits.
Head = Callable[[Tensor, list[Target]], Tensor]


class Sampler:
    def __init__(
        self,
        ops: Ops,
        head: Head,
        transfers: Transfers,
        progressed: Callable[[], None],
    ) -> None:
        self._ops, self._head = ops, head
        self._transfers, self._progressed = transfers, progressed

    def queue(self, x: Tensor, targets: list[Target]) -> list[Tensor]:
        """Sample the token that follows each row of x. Download the results, and `read` them."""
        queued: list[Tensor] = []
        pieces = _pieces(targets)
        for rows, piece in zip(x.split(HEAD_ROWS) if pieces[1:] else [x], pieces, strict=False):
            queued += self._queue(rows, piece)
            self._progressed()
        return queued

    @staticmethod
    def read(targets: list[Target], downloaded: list[Tensor]) -> list[SampledToken]:
        results = iter(downloaded)
        return [sample for piece in _pieces(targets) for sample in _read(piece, results)]

    def _queue(self, x: Tensor, targets: list[Target]) -> list[Tensor]:
        """Ids and their logprobs: those sampled, then the top and branches if a row asks."""
        ops, upload = self._ops, self._transfers.upload
        logits = self._head(x, targets)
        edit = self._editor(targets, logits.shape[1])
        mask = self._masker(targets, logits.shape[1])  # a GPU is still at work on the logits

        def with_logprobs(ids: Tensor) -> list[Tensor]:
            return [ids, ops.logprobs(logits, ids)]

        ids = ops.sample(mask(edit(logits)), self._draws(targets))
        given = [history.given(position) for history, position in targets]
        if any(token is not None for token in given):
            (own,) = upload(np.array([-1 if token is None else token for token in given], np.int32))
            ids = torch.where(own < 0, ids, own)
        results = with_logprobs(ids)

        top, branches = _widths(targets)
        if top:
            results += with_logprobs(ops.top_k(logits, top))
        if branches:
            normaliser = ops.log_sum_exp(logits)[:, None]
            scores = mask(edit(logits - normaliser))  # beam search penalises log-probabilities
            best = ops.top_k(scores, branches)
            results += [*with_logprobs(best), scores.gather(1, best.long())]
        return results

    def _editor(self, targets: list[Target], width: int) -> Callable[[Tensor], Tensor]:
        """A function that applies each row's penalties, biases and bans to its scores."""
        edits = [history.edits(position) for history, position in targets]
        flat = [(e.ids.astype(np.int64) + row * width, *e[1:]) for row, e in enumerate(edits) if e]
        if not flat:
            return lambda scores: scores
        columns = map(np.concatenate, zip(*flat, strict=True))
        at, penalties, offsets = self._transfers.upload(*columns)

        def edit(scores: Tensor) -> Tensor:
            old = scores.take(at)
            return scores.put(at, torch.where(old > 0, old / penalties, old * penalties) + offsets)

        return edit

    def _masker(self, targets: list[Target], width: int) -> Callable[[Tensor], Tensor]:
        """A function that gives -inf to each token that its row's grammar does not allow."""
        masks = [history.mask(position) for history, position in targets]
        if not any(masks):
            return lambda scores: scores
        size = -(-width // 8)
        joined = b"".join([mask[:size] if mask else b"\xff" * size for mask in masks])
        packed, table = self._transfers.upload(np.frombuffer(joined, np.uint8), _MASK_OFFSETS)

        def mask(scores: Tensor) -> Tensor:
            offsets = table.index_select(0, packed.int()).view(len(masks), -1)
            return offsets[:, :width].contiguous().add_(scores)

        return mask

    def _draws(self, targets: list[Target]) -> Draws:
        settings = [target.history.start.sampling for target in targets]
        keys = b"".join(history.key(position) for history, position in targets)
        fields = self._transfers.upload(
            np.array([s.temperature for s in settings], np.float32),
            np.array([s.top_k for s in settings], np.int32),
            np.array([s.top_p for s in settings], np.float32),
            np.array([s.min_p for s in settings], np.float32),
            np.frombuffer(keys, np.int32).reshape(-1, 2),
        )
        return Draws(*fields)


def _pieces(targets: list[Target]) -> list[list[Target]]:
    return [targets[at : at + HEAD_ROWS] for at in range(0, len(targets), HEAD_ROWS)]


def _widths(targets: list[Target]) -> tuple[int, int]:
    """The most top tokens, and the most branches, that any of the rows reports."""
    starts = [target.history.start for target in targets]
    return max(start.top for start in starts), max(start.branches for start in starts)


def _read(targets: list[Target], results: Iterator[Tensor]) -> list[SampledToken]:
    """Take the results of one `_queue` from the iterator."""

    def candidates() -> list[list[Candidate]]:
        rows = zip(next(results).tolist(), next(results).tolist(), strict=True)
        return [list(map(Candidate, *row)) for row in rows]

    starts = [target.history.start for target in targets]
    sampled = list(map(SampledToken, next(results).tolist(), next(results).tolist()))
    top, branches = _widths(targets)
    if top:
        for row, best in enumerate(candidates()):
            sampled[row] = sampled[row]._replace(top=tuple(best[: starts[row].top]))
    if branches:
        rows = zip(candidates(), next(results).tolist(), strict=True)
        for row, (best, scores) in enumerate(rows):
            scored = tuple(zip(best, scores, strict=True))
            sampled[row] = sampled[row]._replace(branches=scored[: starts[row].branches])
    return sampled
