"""From logits to picks."""

import numpy as np
import torch
from torch import Tensor

from ftcluster.steps import Candidate, Pick
from ftops.ops import Draws, Ops
from ftworker.history import Edits, History

# A history, and the position in it of the token to pick.
Target = tuple[History, int]


def pick(ops: Ops, logits: Tensor, targets: list[Target]) -> list[Pick]:
    """Pick one token for each row of logits."""
    openings = [history.opening for history, _ in targets]
    edits = [history.edits(position) for history, position in targets]
    normaliser = ops.log_sum_exp(logits)[:, None]

    def candidates(ids: Tensor) -> list[list[Candidate]]:
        logprobs = logits.gather(1, ids.long()) - normaliser
        rows = zip(ids.tolist(), logprobs.tolist(), strict=True)
        return [list(map(Candidate, *row)) for row in rows]

    ids = ops.sample(_edited(logits, edits), _draws(targets, ops.device))
    for row, (history, position) in enumerate(targets):
        if (given := history.given(position)) is not None:
            ids[row] = given
    picks = [Pick(*chosen) for (chosen,) in candidates(ids[:, None])]

    if most := max(opening.top for opening in openings):
        for row, top in enumerate(candidates(ops.top_k(logits, most))):
            picks[row] = picks[row]._replace(top=tuple(top[: openings[row].top]))
    if most := max(opening.branches for opening in openings):
        scores = _edited(logits - normaliser, edits)  # beam search penalises log-probabilities
        best = ops.top_k(scores, most)
        rows = zip(candidates(best), scores.gather(1, best.long()).tolist(), strict=True)
        for row, (tokens, their_scores) in enumerate(rows):
            branches = tuple(zip(tokens, their_scores, strict=True))
            picks[row] = picks[row]._replace(branches=branches[: openings[row].branches])
    return picks


def _edited(scores: Tensor, edits: list[Edits | None]) -> Tensor:
    width = scores.shape[1]
    flat = [(e.ids + np.int64(row * width), *e[1:]) for row, e in enumerate(edits) if e]
    if not flat:
        return scores
    at, penalties, offsets = (
        torch.from_numpy(np.concatenate(column)).to(scores.device)
        for column in zip(*flat, strict=True)
    )
    old = scores.take(at)
    return scores.put(at, torch.where(old > 0, old / penalties, old * penalties) + offsets)


def _draws(targets: list[Target], device: torch.device) -> Draws:
    settings = [history.opening.sampling for history, _ in targets]
    keys = bytearray().join(history.key(position) for history, position in targets)
    return Draws(
        temperature=torch.tensor([float(s.temperature) for s in settings], device=device),
        top_k=torch.tensor([s.top_k for s in settings], dtype=torch.int32, device=device),
        top_p=torch.tensor([float(s.top_p) for s in settings], device=device),
        min_p=torch.tensor([float(s.min_p) for s in settings], device=device),
        keys=torch.frombuffer(keys, dtype=torch.int32).view(-1, 2).to(device),
    )
