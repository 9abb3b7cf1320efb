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
    output: Output  # as it stands after those


class BeamJob(Job):
    """Nothing is delivered until the search ends, so a replay just searches again."""

    def __init__(self, state: RequestState) -> None:
        super().__init__(state)
        self._beams: list[Beam] = []  # one for each sequence
        self._ended: list[Beam] = []  # best first, and scored with the length penalty
        self._furthest = 0

    def start(self, sequence: Sequence) -> None:
        sequence.tokens = sequence.tokens.copy()  # `known` stays the prompt
        self.sequences, self._beams, self._ended = [sequence], [self._empty(0.0)], []

    def accept(self, rows: list[Row], sampled: list[list[SampledToken]], kv: KvManager) -> None:
        for sequence, row in zip(self.sequences, rows, strict=True):
            kv.confirm(sequence, row.end)
        if self.state.limit == 0:  # the request only scores its prompt
            self._ended = self._beams * self.width
            self._deliver()
            return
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
            beam, update = self._beams[parent], Update(0)
            grown = Beam(score, (*beam.sampled, sample), beam.output.fork())
            grown.output.add(sample, self.state.limit, update)
            if not update.finish:
                survivors.append((self.sequences[parent], grown))
            elif rank < self.width:
                self._ended.append(grown._replace(score=score / penalty))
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

    def _empty(self, score: float) -> Beam:
        return Beam(score, (), Output(self.state.request))

    def _deliver(self) -> None:
        self.finished = True
        # Bans can leave fewer beams than were asked for. The rest are empty.
        nothing = self._empty(float("-inf"))
        for index in self.state.request.indexes:
            beam = self._ended[index] if index < len(self._ended) else nothing
            output, update = Output(self.state.request), Update(index, score=beam.score)
            for sample in beam.sampled:
                output.add(sample, self.state.limit, update)
            update.finish = update.finish or Finish.LENGTH
            self.state.deliver(update)
