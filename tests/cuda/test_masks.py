"""Grammars and NaN on the emulated card, with one wait for it in each step."""

import re
import time
from array import array

import pytest

from ftcluster.matching import Vocabulary
from ftcluster.sampling import Sampling
from ftcluster.steps import Row, SequenceStart
from ftops.cuda import CudaOps
from ftops.reference import ReferenceOps
from ftworker.grammars import Grammars
from ftworker.history import History
from tests.cluster.test_not_finite import POISON, damaged
from tests.constraints.support import compiled
from tests.cuda.test_runner import make_runner
from tests.support.checkpoints import open_model

pytestmark = pytest.mark.slow

REGEX = "[a-h ]{30}"


def test_a_step_with_a_grammar_a_free_row_and_a_nan(card, tmp_path):
    model = damaged("llama", tmp_path)
    vocabulary = Vocabulary.decode(open_model(model).vocabulary)
    grammars, grammar = Grammars(vocabulary, time.thread_time), compiled(REGEX, "regex", vocabulary)

    def run(runner):
        sampling, texts = Sampling(temperature=1.0, top_p=0.9), [array("i", [5]), array("i", [6])]
        histories = {
            n: History(SequenceStart(n, texts[n], 1, sampling, grammar=own), grammars)
            for n, own in enumerate([grammar, ""])
        }
        for position in range(6):
            rows = [Row(n, position, texts[n][-1:], array("i", [n]), 1) for n in range(2)]
            for row in rows:
                histories[row.sequence].extend(row)
            prefill = Row(2, 0, array("i", [1, POISON if position == 3 else 2]), array("i", [2]))
            sampled = runner.sample([prefill, *rows], None, histories)
            assert runner.not_finite == ([2] if position == 3 else [])
            for text, sample in zip(texts, sampled, strict=True):
                text.append(sample.token)
        return texts

    runner = make_runner(model, CudaOps(0))
    card.synchronisations = 0
    texts = run(runner)
    assert card.synchronisations == 6
    assert texts == run(make_runner(model, ReferenceOps()))
    held, free = (b"".join(vocabulary.tokens[token] for token in text[1:]) for text in texts)
    assert re.fullmatch(b"[a-h ]+", held)
    assert not re.fullmatch(b"[a-h ]+", free)
