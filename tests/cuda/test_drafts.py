"""A draft model on the emulated card, beside the model that it drafts for."""

from array import array
from pathlib import Path

import grpc
import pytest
import torch
from transformers import AutoModelForCausalLM

from ftcluster.sampling import Sampling
from ftcluster.steps import SequenceStart
from ftops.cuda import CudaOps
from ftops.cuda_device import Recorder
from ftworker.history import History
from ftworker.model import graphs
from ftworker.model.description import Model
from ftworker.model.drafter import Drafter
from ftworker.weights import WeightStore
from tests.support.checkpoints import VOCAB_SIZE, open_model, reference_greedy, tiny_checkpoint
from tests.support.local_model import LocalModel

pytestmark = pytest.mark.slow

PROMPTS = [list(range(40, 61)), [7, 8, 9]]


def described(folder, draft=None):
    checkpoint = open_model(folder, dtype="float16")
    return Model(str(folder), checkpoint.spec, checkpoint.manifest, b"", draft)


@pytest.mark.parametrize(("ids", "draft_ids"), [(0, 64), (64, 0)], ids=["wider", "narrower"])
def test_a_draft_model_guesses_as_transformers_does(card, tmp_path, monkeypatch, ids, draft_ids):
    monkeypatch.setattr(graphs, "_SIZES", (2,))
    width, shallow = VOCAB_SIZE + ids, {"num_hidden_layers": 1, "max_position_embeddings": 64}
    folder = tiny_checkpoint("llama", tmp_path / "model", vocab_size=width, **shallow)
    small = tiny_checkpoint(
        "llama", tmp_path / "draft", seed=1, vocab_size=VOCAB_SIZE + draft_ids, **shallow
    )
    ops, reference = CudaOps(0), AutoModelForCausalLM.from_pretrained(small)
    with grpc.insecure_channel("127.0.0.1:0") as unused:  # the files are visible
        weights = WeightStore(unused, (), Path())
        drafter = Drafter(ops, described(folder, described(small)), weights, 2, lambda: None)
    model, draft = LocalModel(folder, ops, max_context=32, dtype="float16"), drafter.start(True)

    histories = [
        History(SequenceStart(number, array("i", prompt), len(prompt), Sampling()))
        for number, prompt in enumerate(PROMPTS)
    ]
    assert [draft.open(history) for history in histories] == [21, 3]
    draft.read(histories[0], 16)
    for replays in (0, 1, 1):  # the rest of the prompts is too much for a graph
        card.replays = card.synchronisations = 0
        guesses = draft.guess(histories)
        assert (card.replays, card.synchronisations) == (replays, 1)
        for history, guess in zip(histories, guesses, strict=True):
            logits = reference(torch.tensor([history.tokens.tolist()])).logits[0, -1, :width]
            logprob, token = logits.log_softmax(0).max(0)
            assert guess.token == token.item()
            assert guess.logprob == pytest.approx(logprob.item(), abs=0.03)
            history.tokens.append(guess.token)
        assert model.greedy([5], 2)[0] == reference_greedy(folder, [5], 2)[0]


def test_no_later_plan_captures_on_the_stream_of_a_draft_models_graphs(card):
    """torch frees a stream's cuBLAS workspace with any graph that was captured on it."""
    gpu = CudaOps(0).gpu
    lasting = Recorder(gpu)
    assert lasting._stream not in [Recorder(gpu)._stream for _ in range(100)]
