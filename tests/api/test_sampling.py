"""The settings of a request do what their formulas say, by transformers' logits."""

import math
from collections import Counter

import pytest
import torch
import transformers

from tests.api.support import VOCAB_SIZE

PROMPT = [40, 300, 41, 301, 40, 302]


def logits_after(reference, ids):
    return reference(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 2.5}, []),
        ({"temperature": 2.0, "top_k": 6}, [transformers.TopKLogitsWarper(6)]),
        ({"temperature": 1.5, "top_p": 0.6}, [transformers.TopPLogitsWarper(0.6)]),
        ({"temperature": 2.0, "min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        (
            {"temperature": 3.0, "top_k": 20, "top_p": 0.7},
            [transformers.TopKLogitsWarper(20), transformers.TopPLogitsWarper(0.7)],
        ),
    ],
)
def test_draws_follow_the_expected_distribution(client, reference, settings, warpers):
    scores = logits_after(reference, PROMPT)[-1:] / settings["temperature"]
    chances = transformers.LogitsProcessorList(warpers)(None, scores)[0].softmax(-1)
    drawn = Counter(
        output.token_ids[0]
        for seed in range(4)
        for output in client.generate(
            PROMPT, max_new_tokens=1, n=250, seed=seed, **settings
        ).outputs
    )
    expected = chances * drawn.total()
    assert all(chances[token] > 0 for token in drawn)

    # Pearson's test, with the rare tokens pooled.
    observed = torch.tensor([float(drawn[token]) for token in range(VOCAB_SIZE)])
    common = expected >= 5
    cells = list(zip(observed[common], expected[common], strict=True))
    if expected[~common].sum() > 0:
        cells.append((observed[~common].sum(), expected[~common].sum()))
    assert len(cells) >= 3
    statistic = sum((seen - due) ** 2 / due for seen, due in cells)
    assert torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), statistic / 2) > 1e-3


def best_by_formula(logits, output, settings):
    ids, penalty = [*PROMPT, *output], settings.get("repetition_penalty", 1)
    for token in set(ids):
        logits[token] *= 1 / penalty if logits[token] > 0 else penalty
    for token, times in Counter(output).items():
        logits[token] -= settings.get("presence_penalty", 0)
        logits[token] -= settings.get("frequency_penalty", 0) * times
    for token, bias in settings.get("logit_bias", {}).items():
        logits[token] += bias
    for *before, last in settings.get("bad_words", ()):
        if ids[len(ids) - len(before) :] == before:
            logits[last] = -math.inf
    return logits.index(max(logits))


def checked_greedy(client, reference, **settings):
    """The cluster's output, each token of which is the best by the formulas."""
    response = client.generate(PROMPT, max_new_tokens=40, ignore_eos=True, **settings)
    output = list(response.outputs[0].token_ids)
    rows = logits_after(reference, PROMPT + output)[len(PROMPT) - 1 :].tolist()
    assert output == [best_by_formula(rows[n], output[:n], settings) for n in range(40)]
    return output


@pytest.fixture(scope="module")
def free(client, reference):
    return checked_greedy(client, reference)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6},
        {"presence_penalty": -3.0},
        {"frequency_penalty": -1.5},
        {"logit_bias": {0: 9.0, 7: 8.0}},
        {
            "logit_bias": {0: 14.0, 7: 13.0, 40: 15.0},
            "repetition_penalty": 1.2,
            "presence_penalty": 1.0,
            "frequency_penalty": 1.5,
        },
    ],
)
def test_penalties_and_bias_follow_their_formulas(client, reference, free, settings):
    assert checked_greedy(client, reference, **settings) != free


def test_a_bad_word_is_banned_only_after_its_start(client, reference, free):
    for word in ([free[0]], free[3:6], [PROMPT[-1], free[0]]):
        assert checked_greedy(client, reference, bad_words=[word]) != free
    assert checked_greedy(client, reference, bad_words=[[0, free[2]]]) == free


def assert_scored(entries, ids, logits, top):
    assert [entry.id for entry in entries] == ids
    for entry, logprobs in zip(entries, logits.log_softmax(-1), strict=True):
        assert entry.logprob == pytest.approx(float(logprobs[entry.id]), abs=1e-3)
        best = logprobs.topk(top)
        assert [other.id for other in entry.top] == best.indices.tolist()
        assert [other.logprob for other in entry.top] == pytest.approx(best.values, abs=1e-3)


def test_logprobs_are_the_models_own_whatever_the_sampling(client, reference):
    settings = {"temperature": 3, "seed": 1, "repetition_penalty": 2, "logit_bias": {5: 8}}
    [output] = client.generate(PROMPT, max_new_tokens=12, top_logprobs=4, **settings).outputs
    logits = logits_after(reference, [*PROMPT, *output.token_ids])
    assert_scored(output.logprobs, list(output.token_ids), logits[len(PROMPT) - 1 : -1], 4)


@pytest.mark.parametrize("new_tokens", [0, 2])
def test_a_long_prompt_is_scored_even_when_it_is_cached(client, reference, new_tokens):
    prompt = torch.randint(500, (700,), generator=torch.Generator().manual_seed(3)).tolist()
    client.generate(prompt, max_new_tokens=1)
    settings = {"prompt_logprobs": True, "top_logprobs": 1, "n": 2, "ignore_eos": True}
    response = client.generate(prompt, max_new_tokens=new_tokens, **settings)
    assert_scored(response.prompt_logprobs, prompt[1:], logits_after(reference, prompt)[:-1], 1)
    assert [len(output.token_ids) for output in response.outputs] == [new_tokens] * 2


def test_n_outputs_differ_and_a_seed_repeats_them(client):
    def draw(**settings):
        return client.generate(PROMPT, max_new_tokens=8, ignore_eos=True, temperature=3, **settings)

    response = draw(n=3, seed=7)
    assert [output.index for output in response.outputs] == [0, 1, 2]
    assert len({tuple(output.token_ids) for output in response.outputs}) == 3
    assert (response.usage.prompt_tokens, response.usage.new_tokens) == (len(PROMPT), 24)
    assert draw(n=3, seed=7).outputs == response.outputs
    assert draw(seed=7).outputs[0] == response.outputs[0] != draw(seed=0).outputs[0]
    assert draw(seed=0).outputs == draw(seed=0).outputs
    assert draw().outputs != draw().outputs


def test_unset_settings_come_from_the_model_and_zero_is_not_unset(keyholder):
    def ids(**settings):
        response = keyholder.generate(PROMPT, max_new_tokens=60, ignore_eos=True, **settings)
        return response.outputs[0].token_ids

    default = ids(seed=1)
    assert default == ids(seed=1, temperature=1.5, top_k=7, repetition_penalty=1.3)
    assert default != ids(seed=1, top_k=0)
    assert default != ids(seed=1, repetition_penalty=1)
    assert ids(seed=1, temperature=0) == ids(seed=2, temperature=0) != default
    assert ids(beam_width=2) == ids(beam_width=2, temperature=0, repetition_penalty=1.3)


@pytest.mark.parametrize("extreme", [1e-10, 1e9])
def test_the_extremes_that_are_allowed_give_finite_results(client, extreme):
    names = ["temperature", "repetition_penalty", "presence_penalty", "frequency_penalty"]
    settings = dict.fromkeys(names, extreme) | {"top_k": 2**31 - 1, "seed": 2**64 - 1}
    [output] = client.generate(PROMPT, max_new_tokens=8, logprobs=True, **settings).outputs
    assert output.logprobs and all(math.isfinite(entry.logprob) for entry in output.logprobs)
