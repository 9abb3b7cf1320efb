"""Which draft tokens to propose: those whose expected gain is worth more than their time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from ftcluster.drafts import DRAFT_READ_TOKENS, FREE_ROWS
from ftcluster.steps import Row, SampledToken
from ftworker.history import History
from ftworker.speculation.draft_model import DraftModel
from ftworker.speculation.estimates import Odds, Timings
from ftworker.speculation.lookup import LONGEST_MATCH, SHORTEST_MATCH, look_up

_GRADES = 8  # of the draft model's confidence
_USUAL_ANSWER = 256  # tokens, over which the reading of a prompt must pay for itself
_SMOOTHING = 0.1


class _Guess(NamedTuple):
    token: int
    odds: Odds
    chance: float  # that it is right, and so are all the guesses before it


@dataclass(eq=False)
class _Stream:
    history: History
    room: int
    looked_up: list[_Guess] = field(default_factory=list)
    modelled: list[_Guess] = field(default_factory=list)

    @property
    def guesses(self) -> list[_Guess]:
        return self.modelled or self.looked_up


class _Prices(NamedTuple):
    """Times, as the tokens that the streams get in so long."""

    second: float
    rows: list[float]  # of each number of draft tokens in the next step

    def best(self, chances: Iterable[float]) -> tuple[float, int]:
        """The most that guesses with these chances can gain, and by how many of the likeliest."""
        gains = accumulate(sorted(chances, reverse=True), initial=0.0)
        net = [gain - price for gain, price in zip(gains, self.rows, strict=False)]
        return max(net), net.index(max(net))


class Speculator:
    """Lives on the last stage, which takes about `share` of a step's time through the pipeline."""

    def __init__(
        self, clock: Callable[[], float], draft: DraftModel | None = None, share: float = 1.0
    ) -> None:
        self.clock, self._draft, self._share = clock, draft, share
        lengths = range(SHORTEST_MATCH, LONGEST_MATCH + 1)
        self._by_match = {length: Odds(1 - 1.5 / length) for length in lengths}
        self._by_confidence = [Odds((grade + 2) / (_GRADES + 2)) for grade in range(_GRADES)]
        self._by_model = Odds(0.7)
        self._timings = Timings()
        self._speedup = 1.0
        self._unchecked: dict[int, _Stream] = {}

    def learn(self, sequence: int, sampled: Sequence[SampledToken]) -> None:
        """What was sampled also shows the worth of guesses that were not proposed."""
        if (stream := self._unchecked.pop(sequence, None)) is None:
            return
        for guesses in (stream.looked_up, stream.modelled):
            for guess, sample in zip(guesses, sampled, strict=False):
                was_right = guess.token == sample.token
                guess.odds.learn(was_right)
                if guesses is stream.modelled:
                    self._by_model.learn(was_right)
                if not was_right:
                    break

    def propose(self, rows: list[Row], histories: Mapping[int, History], step_s: float) -> None:
        """After a step that took `step_s`, set the `drafts` of its rows' histories."""
        wanting = [(histories[row.sequence], row.drafts) for row in rows if row.drafts]
        streams = [_Stream(history, room) for history, room in wanting if not history.ended]
        if not streams:
            return
        self._timings.add_step(sum(len(row.tokens) for row in rows), step_s / self._share)
        for stream in streams:
            self._unchecked[stream.history.start.sequence] = stream
            self._look_up(stream)
        if not (self._draft or _chances(streams)):
            return
        if not self._timings.of(len(rows)):
            return  # so that the next step shows what one with no drafts takes

        times = self._timings.steps(range(len(rows), len(rows) + FREE_ROWS))
        second = self._speedup * len(rows) / times[0]
        prices = _Prices(second, [second * (time - times[0]) for time in times])
        began = self.clock()
        if self._draft:
            # Other steps wait behind the draft model, as far as the pipeline is full.
            waiting = min(len(histories) / len(rows), 1 / self._share)
            self._model(self._draft, streams, prices._replace(second=second * waiting))
        gain, count = _choose(streams, prices)

        took = (times[count] + self.clock() - began) / times[0]
        self._speedup += _SMOOTHING * (max(1, (1 + gain / len(rows)) / took) - self._speedup)

    def forget(self, sequence: int) -> None:
        self._unchecked.pop(sequence, None)
        if self._draft:
            self._draft.forget(sequence)

    def _look_up(self, stream: _Stream) -> None:
        tokens, matched = look_up(stream.history.tokens, stream.room)
        for length, token in enumerate(tokens, matched):
            _add(stream.looked_up, token, self._by_match[min(length, LONGEST_MATCH)])

    def _model(self, draft: DraftModel, streams: list[_Stream], prices: _Prices) -> None:
        """Guess with the draft model wherever it beats the lookup, while another pass pays."""
        usual = self._by_model.chance
        active = [s for s in streams if not s.looked_up or s.looked_up[0].chance < usual]
        gain = self._gain_of_a_pass(streams, active, prices) if active else 0.0
        if gain <= 0:
            self._by_model.drift()
            return
        budget_s = gain / len(active) / prices.second
        piece = DRAFT_READ_TOKENS // len(active)
        active = [each for each in active if self._catch_up(draft, each.history, piece, budget_s)]
        lengths = [(stream.history, len(stream.history.tokens)) for stream in active]
        while active:
            began = self.clock()
            guesses = draft.guess([stream.history for stream in active])
            self._timings.add("pass", self.clock() - began)
            for stream, guess in zip(active, guesses, strict=True):
                _add(stream.modelled, guess.token, self._by_confidence[_grade(guess)])
                stream.history.tokens.append(guess.token)
            active = [stream for stream in active if _may_go_on(stream)]
            if active and self._gain_of_a_pass(streams, active, prices) <= 0:
                break
        for history, length in lengths:
            history.rewind(length)

    def _gain_of_a_pass(
        self, streams: list[_Stream], active: list[_Stream], prices: _Prices
    ) -> float:
        usual = self._by_model.chance
        held = _chances(s for s in streams if s.modelled or s not in active)
        hoped = [usual * _chance(stream.modelled) for stream in active]
        gain = prices.best(held + hoped)[0] - prices.best(held)[0]
        return gain - prices.second * self._timings.confirmed("pass")

    def _catch_up(self, draft: DraftModel, history: History, piece: int, saved_s: float) -> bool:
        """Read a piece of what it lacks, if `saved_s` a step repays that. Return if it is ready."""
        if (unread := draft.open(history)) is None:
            return False
        if unread <= FREE_ROWS:
            return True
        left = min(history.start.longest - len(history.tokens), _USUAL_ANSWER)
        steps = left / (1 + self._by_model.chance)
        if unread * self._timings.of("read") > steps * saved_s:
            return False
        began, count = self.clock(), min(unread - 1, piece)
        draft.read(history, count)
        self._timings.add("read", (self.clock() - began) / count)
        return unread - count <= FREE_ROWS


def _choose(streams: list[_Stream], prices: _Prices) -> tuple[float, int]:
    """Propose the likeliest guesses that pay. Return the tokens to expect, and their number."""
    offers = [(guess, stream.history) for stream in streams for guess in stream.guesses]
    offers.sort(key=lambda offer: -offer[0].chance)  # which keeps each stream's in their order
    _, count = prices.best(guess.chance for guess, _ in offers)
    for guess, history in offers[:count]:
        history.drafts.append(guess.token)
    return sum(guess.chance for guess, _ in offers[:count]), count


def _add(guesses: list[_Guess], token: int, odds: Odds) -> None:
    guesses.append(_Guess(token, odds, _chance(guesses) * odds.chance))


def _chance(guesses: list[_Guess]) -> float:
    return guesses[-1].chance if guesses else 1.0


def _chances(streams: Iterable[_Stream]) -> list[float]:
    return [guess.chance for stream in streams for guess in stream.guesses]


def _grade(guess: SampledToken) -> int:
    confidence = math.exp(guess.logprob) if guess.logprob <= 0 else 0  # a draft may give NaN
    return min(int(confidence * _GRADES), _GRADES - 1)


def _may_go_on(stream: _Stream) -> bool:
    history = stream.history
    is_end = history.is_end(len(history.tokens) - 1, history.tokens[-1])
    return len(stream.modelled) < stream.room and not is_end
