"""`gpu_check` in its CPU mode, so that it still works on the day that a card is at hand."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_check.fleet import Answer, worst_error
from ftcluster.v1.inference_pb2 import TokenLogprob
from tests.cuda.build import ROOT
from tests.support.checkpoints import reference_greedy

pytestmark = pytest.mark.slow


def gpu_check(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    rows = [list(map(str.strip, line.split("|"))) for line in result.stdout.splitlines()[2:]]
    return result, {subject: verdict for _, subject, _, verdict, _ in rows}


@pytest.mark.timeout(600)
def test_every_part_runs():
    result, verdicts = gpu_check("--cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [subject for subject, verdict in verdicts.items() if verdict == "passed"] == [
        "Op cases",
        "Early stop",
        "gpt2, float32, 1 of 2 workers",
        "gpt2, float32, 2 of 2 workers",
        "llama, bfloat16, 1 of 2 workers",
        "llama, bfloat16, 2 of 2 workers",
        "Failover in a stream",
        "Toy Llama-3-8B, output",
        "Toy GPT 6.7B, output",
    ]
    assert sum(verdict.startswith("target") for verdict in verdicts.values()) == 4


def test_running_out_of_time_fails_and_still_prints_the_table():
    result, verdicts = gpu_check("--cpu", "--limit-s=0", "--only", "serving", "gpt")
    assert result.returncode == 1
    assert verdicts == {"Device": "", "serving": "FAILED", "gpt": "FAILED"}


def test_a_wrong_token_or_log_probability_counts_as_an_error(tiny_llama):
    reference, prompt = AutoModelForCausalLM.from_pretrained(tiny_llama), [5, 6, 7]

    def error(ids, logprobs):
        sampled = [TokenLogprob(id=i, logprob=p) for i, p in zip(ids, logprobs, strict=True)]
        return worst_error(reference, [Answer(prompt, sampled)])

    ids, logprobs = reference_greedy(tiny_llama, prompt, 4)
    assert error(ids, logprobs) < 1e-4
    assert error(ids, [*logprobs[:3], logprobs[3] - 0.1]) == pytest.approx(0.1, abs=1e-4)
    top = reference(torch.tensor([prompt])).logits[0, -1].log_softmax(0).topk(2)
    (best, second), (_, runner_up) = top.values.tolist(), top.indices.tolist()
    assert error([runner_up], [second]) == pytest.approx(best - second, abs=1e-4)
