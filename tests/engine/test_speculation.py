"""Which draft tokens a last stage proposes, on a clock that the test's costs drive."""

import math
import random
from array import array
from collections import Counter
from functools import partial
from statistics import fmean

import numpy as np
import pytest

from ftcluster.drafts import DraftCache
from ftcluster.sampling import Sampling
from ftcluster.steps import NOT_FINITE, Row, SampledToken, SequenceStart, Step
from ftworker.history import History
from ftworker.speculation import DraftModel, Speculator
from ftworker.speculation.estimates import Timings
from ftworker.speculation.lookup import look_up
from ftworker.stage import Counters, Stage


class Machine:
    """Both models and their clock. A step of one token takes 1, and the model says `text`."""

    def __init__(self, text, *, right, row=0.03, draft_pass=0.05, read=0.01, seed=1):
        self.text, self.right, self.random = text, right, random.Random(seed)
        self.row, self.draft_pass, self.read = row, draft_pass, read
        self.now, self.passes, self.tokens_read = 0.0, 0, 0
        self.sizes = Counter()

    def step_time(self, rows):
        return 1 + self.row * (rows - 1)

    def pass_time(self):
        return self.draft_pass

    def copy_blocks(self, copies): ...
    def copy_states(self, copies): ...

    def sample(self, rows, activations, histories):
        [row] = rows
        self.sizes[row.samples] += 1
        self.now += self.step_time(row.samples)
        return [SampledToken(token, 0.0) for token in self.text[row.start + 1 : row.end + 1]]

    def predict(self, rows, histories):
        [row], [history] = rows, histories
        self.passes += row.samples
        self.tokens_read += len(row.tokens)
        self.now += self.pass_time() * row.samples + self.read * len(row.tokens)
        is_right = self.random.random() < self.right
        guess = self.text[len(history.tokens)] if is_right else -1
        return [SampledToken(guess, math.log(0.5))] * row.samples

    def speedup(self, prompt=10, new_tokens=1000):
        draft = DraftModel(self, DraftCache(1, 1024), 1 << 20, share_prefixes=True)
        stage = Stage(self, Counters(), last=True, speculator=Speculator(lambda: self.now, draft))
        tokens, drafts, longest = array("i", self.text[:prompt]), array("i"), prompt + new_tokens
        starts = [SequenceStart(1, tokens[:], prompt, Sampling(), longest=longest)]
        began = self.now
        while len(tokens) < longest:
            sent = tokens[-1:] + drafts
            row = Row(1, len(tokens) - 1, sent, array("i"), len(sent), drafts=15)
            result = stage.run(Step(1, 1, [row], starts=starts))
            tokens.extend(sample.token for sample in result.sampled[1])
            starts, drafts = [], result.drafts.get(1, array("i"))
        assert tokens.tolist() == self.text[: len(tokens)]
        return (len(tokens) - prompt) / (self.now - began)


NO_REPEATS = list(range(60_000))


def best_fixed_length(right, row, draft_pass):
    """The speedup of whichever constant number of draft tokens is best."""
    return max(
        sum(right**n for n in range(length + 1)) / (1 + length * (row + draft_pass + 0.01))
        for length in range(16)
    )


@pytest.mark.parametrize("right", [0, 0.2, 0.5, 0.75, 0.95])
@pytest.mark.parametrize(("row", "draft_pass"), [(0.01, 0.03), (0.15, 0.1), (0.9, 0.3)])
def test_the_length_follows_the_acceptance_and_the_costs(right, row, draft_pass):
    """The best length's speedup is an expectation, and luck moves one answer's by up to 10%."""
    machine = partial(Machine, NO_REPEATS, right=right, row=row, draft_pass=draft_pass)
    speedup = fmean(machine(seed=seed).speedup() for seed in range(1, 5))
    best = best_fixed_length(right, row, draft_pass)
    assert speedup > max(0.95, 0.9 * best)


def test_a_slow_first_pass_does_not_rule_the_draft_out():
    machine = Machine(NO_REPEATS, right=0.75)
    machine.pass_time = lambda: 2 if machine.passes == 1 else machine.draft_pass
    assert machine.speedup(new_tokens=200) > 0.85 * best_fixed_length(0.75, 0.03, 0.05)


def test_rows_are_added_up_to_where_they_turn_costly():
    machine = Machine(NO_REPEATS, right=0.9)
    machine.step_time = lambda rows: 1 + 0.5 * max(0, rows - 5)
    machine.speedup(new_tokens=500)
    assert machine.sizes[5] > 0.75 * machine.sizes.total()


def test_a_host_that_slows_down_is_not_taken_for_costly_rows():
    machine = Machine(NO_REPEATS, right=0.75)
    machine.step_time = lambda rows: (1 + 0.03 * rows) * min(1 + machine.sizes.total() / 50, 2)
    machine.speedup(new_tokens=600)
    assert machine.sizes[1] + machine.sizes[2] + machine.sizes[3] < 0.1 * machine.sizes.total()


def test_noise_does_not_move_one_timing_against_another():
    timings, rng = Timings(), random.Random(0)
    for size in (1, 1, 2, 2):
        timings.add_step(size, 1.0)
    for _ in range(190):
        timings.add_step(2, 1 + rng.expovariate(5))
    assert timings.of(1) == pytest.approx(timings.of(2), rel=0.2)


def test_prompt_lookup_wins_where_it_is_better():
    machine = Machine(list(range(200)) * 10, right=0.75)
    assert machine.speedup(prompt=210) > 2 * best_fixed_length(0.75, 0.03, 0.05)
    assert machine.passes < 10


def test_the_draft_reads_only_the_end_of_a_long_prompt():
    machine = Machine(NO_REPEATS, right=0.75)
    assert machine.speedup(prompt=50_000, new_tokens=200) > 1.8
    assert machine.tokens_read < 1024


def test_the_draft_stops_reading_a_prompt_that_a_short_answer_cannot_repay():
    machine = Machine(NO_REPEATS, right=0.75, read=0.05)
    machine.speedup(prompt=2000, new_tokens=20)
    assert machine.passes == 0


def test_the_lookup_continues_the_longest_match_and_the_latest_of_those():
    def found(text, most=3):
        tokens, matched = look_up(array("i", map(ord, text)), most)
        return bytes(tokens.tolist()).decode(), matched

    assert found("xabcd1 abcd2 bcd3 xabcd") == ("1 a", 5)
    assert found("abc1 abc2 -abc") == ("2 -", 3)
    assert found("ababab", 5) == ("ababa", 4)
    assert found("abc ab") == ("", 0)


def rescanned(sampling, tokens, prompt_length):
    """Each edit that does something, from the whole context."""
    times, edits = Counter(tokens[prompt_length:]), {}
    for token in {*tokens, *dict(sampling.logit_bias)}:
        offset = -sampling.frequency_penalty * times[token]
        offset = np.float32(offset - sampling.presence_penalty * (times[token] > 0))
        offset = np.float32(float(offset) + dict(sampling.logit_bias).get(token, 0))
        edits[token] = np.float32(sampling.repetition_penalty if token in tokens else 1), offset
    return {token: edit for token, edit in edits.items() if edit != (1, 0)}


@pytest.mark.parametrize("seed", range(8))
def test_penalties_that_are_kept_up_equal_those_of_a_rescan(seed):
    rng = random.Random(seed)
    sampling = Sampling(
        repetition_penalty=[1, 1.3][seed % 2],
        presence_penalty=[0, 0.7][seed // 2 % 2],
        frequency_penalty=[0, 0.1][seed // 4],
        logit_bias=((3, 0.3), (40, -2.1)),
    )
    history = History(SequenceStart(1, array("i", rng.choices(range(20), k=12)), 9, sampling))
    for _ in range(50):
        start = rng.randint(max(9, len(history.tokens) - 4), len(history.tokens))
        tokens = array("i", rng.choices(range(30), k=rng.randint(1, 5)))
        history.extend(row := Row(1, start, tokens, array("i")))
        for position in (rng.randint(1, row.end), row.end):
            ids, *columns = history.edits(position)
            edits = dict(zip(ids.tolist(), zip(*columns, strict=True), strict=True))
            assert len(edits) == len(ids)
            doing = {token: edit for token, edit in edits.items() if edit != (1, 0)}
            assert doing == rescanned(sampling, history.tokens[:position], 9)


def test_a_failure_after_a_draft_token_waits_for_the_next_row():
    history = History(SequenceStart(1, array("i", [1, 2]), 2, Sampling()))
    broken = SampledToken(0, math.nan)
    history.extend(row := Row(1, 1, array("i", [2, 3, 4]), array("i"), 3))
    assert history.accept(row, [SampledToken(3, -1.0), broken, broken]) == (1, "")
    assert history.tokens.tolist() == [1, 2, 3] and not history.ended
    history.extend(row := Row(1, 2, array("i", [3]), array("i"), 1))
    assert history.accept(row, [broken]) == (1, NOT_FINITE)
