"""The last stage's masks: regexes, grammars and choices, drafts, ends and bans."""

import contextlib
import itertools
import random
import re
from array import array

import pytest
from llguidance import LLParserLimits

from benchmarks.random_schemas import random_schema
from ftcluster import matching
from ftcluster.sampling import Sampling
from ftcluster.steps import NOT_FINITE, Row, SampledToken, SequenceStart
from ftcoord.api.constraints import Refusal
from ftworker.grammars import CATCH_UP_S, MASK_S, DeadEnd, Grammars, Matcher
from ftworker.history import History
from tests.constraints.support import (
    END,
    GRAMMARS,
    TURN,
    VOCABULARY,
    admits,
    allowed,
    compiled,
    draw,
    wander,
)

A, B, C = b"abc"
THINKING = f'start: thought <[{TURN}]> /[a-c]+/\nthought[lazy]: /(?s:.*)/ ":"'
SUMS = 'start: sum\r\nsum: sum "+" term | term  // a comment\r\nterm: /[0-9]+/ | "(" sum ")"'


def history(grammar, output=(), **settings):
    settings = {"sampling": Sampling(), "end_ids": (END,)} | settings
    return History(
        SequenceStart(1, array("i", [0, *output]), 1, grammar=grammar, **settings), GRAMMARS
    )


def next_tokens(regex, output, **settings):
    return allowed(history(compiled(regex, "regex"), output, **settings).mask(1 + len(output)))


@pytest.mark.parametrize("regex", [r"\d{3}-\w+/x", "^(yes|no)$", "[é你]{2}\n?", r"(?i)ab\s"])
def test_an_output_matches_its_regex(regex):
    grammar, rng = compiled(regex, "regex"), random.Random(0)
    assert all(re.fullmatch(regex, wander(grammar, rng)) for _ in range(20))


def test_an_output_is_any_one_of_its_choices():
    choices = ["", "a", "ab", 'say "hi"\\', "é🙂\n\x7f\0", "<end>", "a|b"]
    grammar, rng = compiled(choices, "choices"), random.Random(0)
    assert {wander(grammar, rng) for _ in range(300)} <= set(choices)
    assert all(admits(grammar, choice) for choice in choices)


def test_a_lark_grammar_as_an_editor_on_windows_saves_it():
    grammar = compiled("\N{BYTE ORDER MARK}" + SUMS, "grammar")
    assert admits(grammar, "(1+20)+3")
    assert not admits(grammar, "(1+20")


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("regex", "", "is empty"),
        ("regex", "a(", "unclosed group"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "[a&&b]", "no token can come next"),
        ("choices", [], "is empty"),
        ("choices", ["a", 1], "list of strings"),
        ("grammar", 'answer: "a"', "start"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "start: <[9999]>", "too large"),
        ("grammar", 'start: a\na[capture, stop="x"]: /.*/', "stop="),
        ("grammar", "start: a\na[max_tokens=3]: /.*/", "max_tokens="),
        ("grammar", "start: a\na[temperature=0.5]: /.*/", "temperature="),
    ],
)
def test_a_refusal_names_its_cause(kind, value, cause):
    with pytest.raises(Refusal) as refusal:
        compiled(value, kind)
    assert refusal.value.args[0] == "field"
    assert cause in refusal.value.args[1]


def test_masks_after_any_drafts_are_those_of_a_fresh_admission():
    rng, checked = random.Random(0), 0
    grammars = [compiled(random_schema(seed)) for seed in range(25)]
    for grammar in grammars + 5 * [compiled(THINKING, "grammar"), compiled(SUMS, "grammar")]:
        live, output = history(grammar), []
        while len(output) < 50 and output[-2:] != [END, END]:
            drafts, expected = [], [history(grammar, output).mask(1 + len(output))]
            for _ in range(rng.randrange(4)):
                mask = expected[-1]
                is_wild = mask is None or rng.random() < 0.2
                drafts.append(rng.choice([A, END, TURN, 0]) if is_wild else draw(mask, rng))
                fresh = history(grammar, output + drafts)
                follows = mask and drafts[-1] in allowed(mask)
                expected.append(fresh.mask(len(fresh.tokens)) if follows else None)
            row = Row(1, len(output), array("i", [[0, *output][-1], *drafts]), array("i"))
            live.extend(row)
            assert [live.mask(p) for p in range(row.start + 1, row.end + 1)] == expected
            kept = rng.randint(0, sum(mask is not None for mask in expected) - 1)
            output += [*drafts[:kept], draw(expected[kept], rng)]
            checked += len(expected)
    assert checked > 500


def test_end_ids_come_only_where_the_grammar_is_complete():
    assert next_tokens("a[bc]c?", [A]) == [B, C]
    assert next_tokens("a[bc]c?", [A, B]) == [C, END]
    assert next_tokens("a[bc]c?", [A], end_ids=(END, TURN, C)) == [B]
    assert next_tokens("a[bc]c?", [A, B], end_ids=(END, TURN)) == [C, TURN, END]


def test_a_grammar_may_name_an_end_id():
    assert allowed(history(compiled(f'start: "a" <[{END}]>', "grammar"), [A]).mask(2)) == [END]


def test_the_models_end_id_pads_an_output_that_may_not_end():
    assert next_tokens("ab?", [A], min_new_tokens=5) == [B]
    assert next_tokens("ab?", [A, B], min_new_tokens=5, end_ids=(END, C)) == [END]
    assert next_tokens("ab?", [A, END, END], end_ids=()) == [END]
    assert history(compiled("a", "regex"), [A], min_new_tokens=5).edits(2) is None


def failure(regex, drafts, sampled, **settings):
    """Of a row with these drafts, or else of the next row, if that takes up a position of it."""
    live = history(compiled(regex, "regex"), **settings)

    def run(start, tokens):
        live.extend(row := Row(1, start, tokens, array("i"), samples=len(tokens)))
        for position in range(start + 1, row.end + 1):
            live.mask(position)
        return live.accept(row, [SampledToken(*sample) for sample in sampled[start:]])

    count, cause = run(0, array("i", [0, *drafts]))
    if not live.ended and live.tokens[1:].tolist() == drafts:
        count, cause = run(count, live.tokens[count:])
    return cause


def test_only_what_follows_accepted_drafts_can_fail_a_sequence():
    bans, nan = {"sampling": Sampling(bad_words=((A, C),))}, float("nan")
    assert "bad_words" in failure("[ab]c", [A], [(A, 0), (0, 0)], **bans)
    assert not failure("[ab]c", [A], [(B, 0), (0, 0)], **bans)
    assert not failure("[ab]c", [C], [(A, 0), (0, 0)])
    assert failure("[ab]c", [A], [(A, 0), (C, nan)]) == NOT_FINITE
    assert not failure("[ab]c", [A], [(B, 0), (C, nan)])
    assert not failure("a?", [END], [(END, 0), (END, nan)])


def test_an_output_that_passes_a_limit_of_the_lexer_fails_alone(monkeypatch):
    monkeypatch.setattr(matching, "_LIMITS", LLParserLimits(max_lexer_states=100))
    grammars = Grammars(VOCABULARY, clock=lambda: 0)
    grammar = compiled("b(a|b)*a(a|b){500}|c+", "regex")
    culprit, bystander = (Matcher(grammars, grammar, ()) for _ in range(2))
    with pytest.raises(DeadEnd, match="cannot be held to its constraint: lexer error"):
        for length in range(500):
            culprit.mask([B] + length * [A], (), True)
    assert allowed(bystander.mask([C], (), True)) == [C, END]
    assert allowed(Matcher(grammars, grammar, ()).mask([], (), True)) == [B, C]


@pytest.mark.parametrize(("mask_s", "fails"), [(0.9 * MASK_S, False), (3 * MASK_S, True)])
def test_a_grammar_may_not_keep_the_step_waiting(mask_s, fails):
    grammars = Grammars(VOCABULARY, itertools.count(step=mask_s).__next__)
    matcher, masks = Matcher(grammars, compiled("a+", "regex"), ()), 0
    with pytest.raises(DeadEnd, match="ms a token") if fails else contextlib.nullcontext():
        for masks in range(100):
            matcher.mask(masks * [A], (), True)
    assert masks > 3


def test_nor_may_the_tokens_that_an_output_starts_with():
    grammars = Grammars(VOCABULARY, itertools.count(step=CATCH_UP_S / 100).__next__)
    grammar = compiled("a+", "regex")
    assert A in allowed(Matcher(grammars, grammar, ()).mask(90 * [A], (), True))
    with pytest.raises(DeadEnd, match="to follow the tokens so far"):
        Matcher(grammars, grammar, ()).mask(110 * [A], (), True)
