"""Beam search, with the rules of transformers' `generate` and its default early stopping."""

from __future__ import annotations

from typing import NamedTuple

from ftcluster.steps import Row, SampledToken
from ftcoord.engine.jobs import Job, RequestState
from ftcoord.engine.kv_manager import KvManager, Sequence
from ftcoord.engine.output import Output
from ftcoord.engine.request import Finish, Update


class Beam(NamedTuple):
    score: float
    sampled: tuple[SampledToken, ...]


class BeamJob(Job):
    """Nothing is delivered until the search ends, so a replay just searches again."""

    def __init__(self, state: RequestState) -> None:
        super().__init__(state)
        self._beams: list[Beam] = []  # one for each sequence
        self._ended: list[Beam] = []  # best first, and scored with the length penalty
        self._furthest = 0
        request = state.request
        # A token may be one byte, and a few more settle where its characters begin.
        self._reach = 4 + max(map(len, [*request.stop_ids, *map(str.encode, request.stop), ()]))

    def start(self, sequence: Sequence) -> None:
        sequence.tokens = sequence.tokens.copy()  # `known` stays the prompt
        self.sequences, self._beams, self._ended = [sequence], [Beam(0.0, ())], []

    def accept(self, rows: list[Row], sampled: list[list[SampledToken]], kv: KvManager) -> None:
        for sequence, row in zip(self.sequences, rows, strict=True):
            kv.confirm(sequence, row.end)
        length = len(self._beams[0].sampled) + 1
        if length > self._furthest:
            self._furthest, self.crashes, self.crashes_alone = length, 0, 0

        offers = [
            (beam.score + score, parent, SampledToken(*candidate, sample.top))
            for parent, (beam, (sample,)) in enumerate(zip(self._beams, sampled, strict=True))
            for candidate, score in sample.branches
            if score > float("-inf")
        ]
        offers.sort(key=lambda offer: -offer[0])
        penalty = length**self.state.request.length_penalty
        survivors: list[tuple[Sequence, Beam]] = []
        for rank, (score, parent, sample) in enumerate(offers):
            if len(survivors) == self.width:
                break
            grown = (*self._beams[parent].sampled, sample)
            if not self._follow(grown, max(0, length - self._reach)).finish:
                survivors.append((self.sequences[parent], Beam(score, grown)))
            elif rank < self.width:
                self._ended.append(Beam(score / penalty, grown))
        self._ended = sorted(self._ended, key=lambda beam: -beam.score)[: self.width]

        bar = self._ended[-1].score if len(self._ended) == self.width else float("-inf")
        if survivors and survivors[0][1].score / penalty > bar:
            self._carry_on(survivors, kv)
        else:
            self._deliver()

    def _carry_on(self, survivors: list[tuple[Sequence, Beam]], kv: KvManager) -> None:
        """A parent's first child takes its sequence, and the others get forks of it."""
        childless, self.sequences = self.sequences, []
        for parent, _ in survivors:
            if parent in childless:
                childless.remove(parent)
                self.sequences.append(parent)
            else:
                self.sequences.append(kv.fork(parent))
        for sequence in childless:
            kv.retire(sequence)
        self._beams = [beam for _, beam in survivors]
        for sequence, beam in zip(self.sequences, self._beams, strict=True):
            sequence.tokens.ids.append(beam.sampled[-1].token)

    def _follow(self, sampled: tuple[SampledToken, ...], start: int = 0) -> Update:
        """What sampled[start:] amount to, by the same rules as any other output."""
        output = Output(self.state.request, [sample.token for sample in sampled[:start]])
        update = Update(0)
        for sample in sampled[start:]:
            update.finish = None
            output.add(sample, self.state.limit, update)
        return update

    def _deliver(self) -> None:
        self.finished = True
        # Bans can leave fewer beams than were asked for. The rest are empty.
        nothing = Beam(float("-inf"), ())
        for index in range(self.state.request.n):
            beam = self._ended[index] if index < len(self._ended) else nothing
            update = self._follow(beam.sampled)
            update.index, update.score = index, beam.score
            update.finish = update.finish or Finish.LENGTH
            self.state.deliver(update)
