"""Beam search, with the rules of transformers' `generate` and its default early stopping."""

from __future__ import annotations

from typing import NamedTuple

from ftcluster.steps import Pick, Row
from ftcoord.engine.jobs import Job, Ticket
from ftcoord.engine.output import Output
from ftcoord.engine.request import Finish, Update
from ftcoord.engine.sequences import Sequence, Sequences


class Beam(NamedTuple):
    score: float
    picks: tuple[Pick, ...]


class BeamJob(Job):
    """Nothing is delivered until the search ends, so a replay just searches again."""

    def __init__(self, ticket: Ticket) -> None:
        super().__init__(ticket)
        self._beams: list[Beam] = []  # one for each sequence
        self._ended: list[Beam] = []  # best first, and scored with the length penalty
        self._furthest = 0
        request = ticket.request
        # A token may be one byte, and a few more settle where its characters begin.
        self._reach = 4 + max(map(len, [*request.stop_ids, *map(str.encode, request.stop), ()]))

    def start(self, sequence: Sequence) -> None:
        sequence.tokens = sequence.tokens.copy()  # `known` stays the prompt
        self.sequences, self._beams, self._ended = [sequence], [Beam(0.0, ())], []

    def accept(self, rows: list[Row], picks: list[list[Pick]], books: Sequences) -> None:
        for sequence, row in zip(self.sequences, rows, strict=True):
            books.confirm(sequence, row.end)
        length = len(self._beams[0].picks) + 1
        if length > self._furthest:
            self._furthest, self.crashes, self.crashes_alone = length, 0, 0

        offers = [
            (beam.score + score, parent, Pick(*candidate, pick.top))
            for parent, (beam, (pick,)) in enumerate(zip(self._beams, picks, strict=True))
            for candidate, score in pick.branches
            if score > float("-inf")
        ]
        offers.sort(key=lambda offer: -offer[0])
        penalty = length**self.ticket.request.length_penalty
        survivors: list[tuple[Sequence, Beam]] = []
        for rank, (score, parent, pick) in enumerate(offers):
            if len(survivors) == self.width:
                break
            grown = (*self._beams[parent].picks, pick)
            if not self._follow(grown, max(0, length - self._reach)).finish:
                survivors.append((self.sequences[parent], Beam(score, grown)))
            elif rank < self.width:
                self._ended.append(Beam(score / penalty, grown))
        self._ended = sorted(self._ended, key=lambda beam: -beam.score)[: self.width]

        bar = self._ended[-1].score if len(self._ended) == self.width else float("-inf")
        if survivors and survivors[0][1].score / penalty > bar:
            self._carry_on(survivors, books)
        else:
            self._deliver()

    def _carry_on(self, survivors: list[tuple[Sequence, Beam]], books: Sequences) -> None:
        """A parent's first child takes its sequence, and the others get forks of it."""
        childless, self.sequences = self.sequences, []
        for parent, _ in survivors:
            if parent in childless:
                childless.remove(parent)
                self.sequences.append(parent)
            else:
                self.sequences.append(books.fork(parent))
        for sequence in childless:
            books.retire(sequence)
        self._beams = [beam for _, beam in survivors]
        for sequence, beam in zip(self.sequences, self._beams, strict=True):
            sequence.tokens.ids.append(beam.picks[-1].token)

    def _follow(self, picks: tuple[Pick, ...], start: int = 0) -> Update:
        """What picks[start:] amount to, by the same rules as any other output."""
        output = Output(self.ticket.request, [pick.token for pick in picks[:start]])
        update = Update(0)
        for pick in picks[start:]:
            update.finish = None
            output.add(pick, self.ticket.limit, update)
        return update

    def _deliver(self) -> None:
        self.finished = True
        # Bans can leave fewer beams than were asked for. The rest are empty.
        nothing = Beam(float("-inf"), ())
        for index in range(self.ticket.request.n):
            beam = self._ended[index] if index < len(self._ended) else nothing
            update = self._follow(beam.picks)
            update.index, update.score = index, beam.score
            update.finish = update.finish or Finish.LENGTH
            self.ticket.deliver(update)
