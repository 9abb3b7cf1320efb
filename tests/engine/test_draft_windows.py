"""What a draft model has to read of a sequence, after the sequences before it have ended."""

from array import array

import pytest

from ftcluster.drafts import DraftCache
from ftcluster.sampling import Sampling
from ftcluster.steps import SequenceStart
from ftworker.history import History
from ftworker.speculation import DraftModel
from tests.engine.symbolic import SymbolicDraft

CHAT, OTHER, THIRD = (list(range(first, first + 600)) for first in (0, 1000, 2000))


def reader(share_prefixes=True):
    """A function that drafts for a sequence, ends it, and gives the tokens that had to be read."""
    draft = DraftModel(SymbolicDraft(), DraftCache(2, 256), 5000, share_prefixes)

    def read(tokens):
        history = History(SequenceStart(1, array("i", tokens), len(tokens), Sampling()))
        unread = draft.open(history)
        draft.guess([history])  # which checks all that is cached
        draft.forget(1)
        return unread

    return read


@pytest.mark.parametrize(("share_prefixes", "unread"), [(True, 120 - 96), (False, 120)])
def test_the_next_turn_reads_only_what_is_new_unless_prefixes_are_private(share_prefixes, unread):
    read = reader(share_prefixes)
    assert read(CHAT[:100]) == 100
    assert read(CHAT[:120]) == unread


def test_less_than_a_block_of_a_guessed_prefix_shows_in_nothing():
    def after(matching):
        read = reader()
        read(CHAT[:100])
        return read(CHAT[:matching] + OTHER[matching:100])

    assert {after(matching) for matching in range(64, 80)} == {100 - 64}


def test_a_stranger_takes_the_window_that_was_used_longest_ago():
    read = reader()
    for tokens in (OTHER, CHAT, THIRD):
        assert read(tokens[:100]) == 100
    assert read(CHAT[:100]) == 4
    assert read(OTHER[:100]) == 100


def test_a_conversation_longer_than_a_window_is_read_again_only_when_that_is_full():
    read = reader()
    assert read(CHAT[:400]) == 128
    assert read(CHAT[:440]) == 40
    assert read(CHAT[:600]) == 128
