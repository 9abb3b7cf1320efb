"""The rules that end an output, against the plain reading of the whole text."""

from unittest.mock import Mock

from hypothesis import given, settings
from hypothesis import strategies as st

from ftcluster.steps import Candidate, SampledToken
from ftcoord.engine.beams import BeamJob
from ftcoord.engine.jobs import RequestState
from ftcoord.engine.output import Output
from ftcoord.engine.request import Finish, Request, Update

PIECES = ["a", "b", "ab", "ba", "aab", " ", "<end>"]
END = PIECES.index("<end>")


class Spelling:
    def __init__(self, _):
        pass

    def step(self, token):
        return PIECES[token]

    def flush(self):
        return ""


def follow(tokens, **settings):
    """Each token's update, up to the one that finishes."""
    output, updates = Output(Request("", [0], detokenizer=Spelling, **settings)), []
    for token in tokens:
        updates.append(update := Update(0))
        output.add(SampledToken(token, 0.0), len(tokens), update)
        if update.finish:
            return updates
    raise AssertionError("it never finished")


@settings(max_examples=500, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, END - 1), min_size=1, max_size=12),
    st.lists(st.text("ab ", min_size=1, max_size=5), max_size=3),
)
def test_what_is_streamed_is_the_text_before_the_first_stop_string(tokens, stops):
    updates = follow(tokens, stop=tuple(stops))
    whole = "".join(PIECES[token] for token in tokens)
    matches = [(whole.find(s) + len(s), whole.find(s), s) for s in stops if s in whole]
    _, end, matched = min(matches, default=(0, len(whole), None))
    assert "".join(update.text for update in updates) == whole[:end]
    assert updates[-1].matched_stop == matched
    assert updates[-1].finish == (Finish.STOP if matches else Finish.LENGTH)


def test_a_near_miss_is_held_only_while_it_could_match():
    updates = follow([0, 1, 5, 0, END], stop=("abb",), end_ids=frozenset([END]))
    assert [update.text for update in updates] == ["", "", "ab ", "", "a"]
    assert updates[-1].finish is Finish.END_ID


def test_min_new_tokens_holds_off_stop_strings_and_stop_ids():
    tokens = [2, 5, 5, 2, 5]
    for stop, text in [({"stop": ("ab",)}, "ab  "), ({"stop_ids": ((2,),)}, "ab  ab")]:
        assert len(follow(tokens, **stop)) == 1
        updates = follow(tokens, min_new_tokens=2, **stop)
        assert (len(updates), "".join(update.text for update in updates)) == (4, text)


def test_stop_ids_match_within_the_output_and_not_the_prompt():
    assert len(follow([1, 0, 1, 5], stop_ids=((0, 1),))) == 3


def search(steps, **settings):
    """The updates of a beam search that prefers "a", and how many tokens it spelled."""
    spelled, updates = [], []

    class Counting(Spelling):
        def step(self, token):
            spelled.append(token)
            return super().step(token)

    request = Request("", [0], beam_width=2, n=2, detokenizer=Counting, **settings)
    job, kv = BeamJob(RequestState(request, updates.append, call=None, limit=steps)), Mock()
    kv.fork.side_effect = lambda _: Mock()
    job.start(Mock())
    while not job.finished:
        branches = tuple((Candidate(token, -1.0), -1.0 - token) for token in range(3))
        sampled = [[SampledToken(0, 0.0, branches=branches)] for _ in job.sequences]
        job.accept([Mock() for _ in job.sequences], sampled, kv)
    return updates, len(spelled)


def test_a_long_stop_string_costs_a_beam_search_no_more_work():
    (stopped, work), (plain, plain_work) = search(400, stop=("a" * 299 + "!",)), search(400)
    assert [update.text for update in stopped] == [update.text for update in plain]
    assert 2 * 400 < work == plain_work < 5 * 400


def test_each_beam_finds_its_own_stop_however_far_back_it_begins():
    (best, second), _ = search(400, stop=("a" * 300,), length_penalty=0.0)
    assert (len(best.sampled), best.text, best.finish) == (300, "", Finish.STOP)
    assert "b" in second.text
