"""A draft model that is shown the model's logits guesses better."""

import math

import torch

from ftcluster.drafts import KEPT_ERRORS
from ftops.cpu import CpuOps
from ftworker.model.corrections import Corrections
from ftworker.model.transfers import OnHost

WIDTH, VOCABULARY, TOPICS = 64, 200, 4


class Pair:
    """A model, and a draft that has one habitual error for each kind of state."""

    def __init__(self):
        torch.manual_seed(0)
        self.corrections = Corrections(CpuOps(1), OnHost(), WIDTH, VOCABULARY)
        self.corrections.begin(1)
        self.states, self.habits = torch.randn(TOPICS, 1, WIDTH), torch.randn(TOPICS, 1, VOCABULARY)

    def guess(self, position):
        """The model's logits, the draft's own, and the corrected ones."""
        topic, right = position % TOPICS, torch.randn(1, VOCABULARY)
        own, state = right + self.habits[topic], self.states[topic] + torch.randn(1, WIDTH) / 4
        return right, own, self.corrections.apply(own, state, position)

    def run(self, positions):
        """How often the draft's own choice was right, and how often the corrected one."""
        plain = better = 0
        for position in positions:
            right, own, corrected = self.guess(position)
            self.corrections.learn({position: right})
            plain += right.argmax() == own.argmax()
            better += right.argmax() == corrected.argmax()
        return plain, better


def test_an_error_that_recurs_in_like_states_is_taken_out():
    plain, better = Pair().run(range(10 * KEPT_ERRORS))
    assert better > 1.5 * plain > 0


def test_a_guess_that_no_step_checked_teaches_nothing():
    pair = Pair()
    right, _, _ = pair.guess(0)
    pair.corrections.learn({1: right})
    pair.corrections.learn({0: right})  # too late: by now it follows other tokens
    _, own, corrected = pair.guess(TOPICS)
    assert torch.equal(corrected, own)


def test_nothing_of_one_sequence_reaches_the_next():
    fresh, used = Pair(), Pair()
    for position in range(KEPT_ERRORS):
        used.guess(position)
        used.corrections.learn({position: torch.full([1, VOCABULARY], math.nan)})
    used.corrections.begin(2)

    def last_logits(pair):
        torch.manual_seed(1)
        pair.run(range(8))
        return pair.guess(8)[2]

    assert torch.equal(last_logits(used), last_logits(fresh))
