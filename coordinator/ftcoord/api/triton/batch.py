"""Shows a batch's independent requests as FasterTransformer ran them: a token a row at each step.

With B rows, K beams, prompts padded to W, and at most N new tokens:

    output_ids              [B, K, W + N]   the prompt, the new tokens, then padding
    sequence_length         [B, K]          W, plus the number of new tokens
    response_input_lengths  [B, K]          the prompt's true length
    output_log_probs        [B, K, N]       of each new token, then 0
    cum_log_probs           [B, K]          their sum
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import NamedTuple

from ftcluster.steps import SampledToken
from ftcoord.api.triton.tensors import Tensors, allocate
from ftcoord.engine.request import Request, Update


def padding(end_ids: Iterable[int]) -> int:
    return min(end_ids, default=0)


class Row(NamedTuple):
    request: Request
    updates: AsyncIterator[Update]


class _Beam:
    def __init__(self) -> None:
        self.unshown: deque[SampledToken] = deque()
        self.finished = False


class Batch:
    def __init__(self, rows: Sequence[Row], width: int) -> None:
        self._rows = rows
        self._beams = [[_Beam() for _ in range(row.request.n)] for row in rows]
        self._step = 0
        width = max(width, 1)  # where every prompt is empty, each is its start_id
        shape = len(rows), rows[0].request.n
        most = max(row.request.max_new_tokens or 0 for row in rows)
        self.tensors: Tensors = {
            "output_ids": allocate((*shape, width + most), "UINT32"),
            "sequence_length": allocate(shape, "UINT32") + width,
            "response_input_lengths": allocate(shape, "INT32"),
            "cum_log_probs": allocate(shape, "FP32"),
            "output_log_probs": allocate((*shape, most), "FP32"),
        }
        for index, (request, _) in enumerate(rows):
            self.tensors["output_ids"][index] = padding(request.end_ids)
            self.tensors["output_ids"][index, :, : len(request.prompt)] = request.prompt
            self.tensors["response_input_lengths"][index] = len(request.prompt)

    @property
    def finished(self) -> bool:
        return all(beam.finished and not beam.unshown for beams in self._beams for beam in beams)

    async def step(self) -> None:
        """Add one token to each beam that has not ended. Faster rows run on meanwhile."""
        for index, (row, beams) in enumerate(zip(self._rows, self._beams, strict=True)):
            while not all(beam.unshown or beam.finished for beam in beams):
                update = await anext(row.updates)
                beams[update.index].unshown += update.sampled
                beams[update.index].finished = update.finish is not None
            for k, beam in enumerate(beams):
                if beam.unshown:
                    self._show(beam.unshown.popleft(), index, k, len(row.request.prompt))
        self._step += 1
        await asyncio.sleep(0)  # beams arrive whole, and showing them must not hog the loop

    def _show(self, sample: SampledToken, row: int, beam: int, prompt_length: int) -> None:
        self.tensors["output_ids"][row, beam, prompt_length + self._step] = sample.token
        self.tensors["sequence_length"][row, beam] += 1
        self.tensors["output_log_probs"][row, beam, self._step] = sample.logprob
        self.tensors["cum_log_probs"][row, beam] += sample.logprob
