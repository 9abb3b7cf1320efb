"""A malformed step never gets near a kernel."""

from array import array
from dataclasses import replace

import numpy as np
import pytest

from ftcluster import codec
from ftcluster.sampling import Sampling
from ftcluster.steps import Row, SequenceStart, Step
from ftworker.validation import Bounds, check_step
from tests.engine.symbolic import VOCABULARY, make_spec

BOUNDS = Bounds(make_spec(hidden_size=3), 4, 8, 2, 32, takes_activations=True)
ROW = Row(1, 15, array("i", [1, 2]), array("i", [3, 0]), samples=1)
START = SequenceStart(
    1, array("i", [5] * 17), 17, Sampling(0.5, logit_bias=((2, 1.5),)), end_ids=(3,)
)
STEP = Step(7, 1, [ROW], [(1, 2)], [START], np.ones((2, 3), np.float32))


def receive(message, payload):
    check_step(step := codec.decode_step(message, payload), BOUNDS)
    return step


def send(step):
    payload = b"" if step.activations is None else step.activations.tobytes()
    return receive(codec.encode_step(step), payload)


def with_row(**changes):
    return replace(STEP, rows=[ROW._replace(**changes)])


def with_start(**changes):
    return replace(STEP, starts=[replace(START, **changes)])


def test_a_good_step_arrives_as_it_was_sent():
    step = send(STEP)
    assert np.array_equal(step.activations, STEP.activations)
    assert replace(step, activations=None) == replace(STEP, activations=None)


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        (with_row(tokens=array("i", [1, VOCABULARY])), "outside the vocabulary"),
        (with_row(tokens=array("i", [1, -1])), "outside the vocabulary"),
        (with_row(blocks=array("i", [3, 4])), "outside the KV cache"),
        (with_row(blocks=array("i", [-1, 0])), "outside the KV cache"),
        (with_row(blocks=array("i", [3])), "do not add up"),
        (with_row(start=-1), "before position 0"),
        (with_row(start=31, blocks=array("i", [0, 1, 2])), "past the context"),
        (with_row(samples=3), "more positions"),
        (with_row(span=18), "cuts a span"),
        (replace(STEP, rows=[ROW] * 3, activations=None), "too large"),
        (replace(STEP, copies=[(0, 4)]), "outside the KV cache"),
        (replace(STEP, activations=None), "activations"),
        (replace(STEP, activations=np.ones((2, 4), np.float32)), "activations"),
        (replace(STEP, activations=np.ones((3, 3), np.float32)), "wrong size"),
        (with_start(end_ids=(VOCABULARY,)), "unknown token"),
        (with_start(prompt_length=18), "without a prompt"),
        (with_start(top=VOCABULARY + 1), "too many candidates"),
        (with_start(sampling=Sampling(float("nan"))), "out of range"),
        (with_start(sampling=Sampling(bad_words=((),))), "empty bad word"),
    ],
)
def test_a_bad_step_is_refused(step, complaint):
    with pytest.raises(codec.MalformedStep, match=complaint):
        send(step)


@pytest.mark.parametrize("field", ["rows", "tokens", "blocks", "copies"])
def test_a_truncated_array_is_refused(field):
    message = codec.encode_step(STEP)
    whole = getattr(message, field)
    for length in range(1, len(whole)):
        setattr(message, field, whole[:length])
        with pytest.raises(codec.MalformedStep):
            receive(message, STEP.activations.tobytes())


def test_activations_that_are_cut_short_or_of_another_type_are_refused():
    message, whole = codec.encode_step(STEP), STEP.activations.tobytes()
    for length in range(len(whole)):
        with pytest.raises(codec.MalformedStep, match="wrong size"):
            receive(message, whole[:length])
    message.activation_type = "int32"
    with pytest.raises(codec.MalformedStep, match="unknown type"):
        receive(message, whole)


@pytest.mark.parametrize("token", [VOCABULARY, -1])
def test_one_bad_token_among_thousands_is_found(token):
    history = array("i", [VOCABULARY - 1] * 5000)
    send(with_start(history=history))
    history[4321] = token
    with pytest.raises(codec.MalformedStep, match="unknown token"):
        send(with_start(history=history))
