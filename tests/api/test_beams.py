"""Beam search gives transformers' beams and scores, on the real gpt2."""

import pytest
import torch
import transformers

import ftclient
from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow

MODEL = "openai-community/gpt2"
PROMPT = [464, 3139, 286, 4881, 318]  # "The capital of France is"
END, FULL_STOP, COMMA = 50256, 13, 11


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    with (
        Cluster(tmp_path_factory.mktemp("gpt2"), MODEL, workers=2, dtype="float32") as cluster,
        ftclient.Client(cluster.address) as client,
    ):
        yield client, transformers.AutoModelForCausalLM.from_pretrained(MODEL)
        cluster.wait_clean()


@pytest.mark.parametrize(
    ("width", "n", "ends", "settings"),
    [
        (4, 4, [], {}),
        (3, 1, [], {"length_penalty": 2.0}),
        (4, 4, [FULL_STOP], {}),
        (4, 3, [FULL_STOP, COMMA], {"length_penalty": 0.0}),
        (3, 3, [FULL_STOP, COMMA], {"length_penalty": 2.0}),
        (2, 2, [FULL_STOP], {"length_penalty": -1.0}),
        (3, 3, [FULL_STOP, COMMA], {"min_new_tokens": 7, "repetition_penalty": 1.4}),
    ],
)
def test_beams_and_scores_equal_those_of_transformers(gpt2, width, n, ends, settings):
    client, reference = gpt2
    expected = reference.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=14,
        do_sample=False,
        num_beams=width,
        num_return_sequences=n,
        eos_token_id=[END, *ends],
        pad_token_id=END,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    lengths = (expected.beam_indices >= 0).sum(-1).tolist()
    beams = expected.sequences[:, len(PROMPT) :].tolist()

    outputs = client.generate(
        PROMPT, max_new_tokens=14, beam_width=width, n=n, end_ids=ends, **settings
    ).outputs
    assert [list(output.token_ids) for output in outputs] == [
        beam[:length] for beam, length in zip(beams, lengths, strict=True)
    ]
    scores = expected.sequences_scores.tolist()
    assert [output.score for output in outputs] == pytest.approx(scores, rel=1e-4, abs=1e-4)
    ended = [o.finish_reason == ftclient.FinishReason.FINISH_REASON_END_ID for o in outputs]
    assert ended == [output.token_ids[-1] in (END, *ends) for output in outputs]
