"""transformers' opinion of what the daemons generate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.gpu_check.fleet import Answer
from benchmarks.gpu_check.table import Line, checked

_CHUNK = 2048  # tokens at a time, which bounds the memory of attention's scores and the logits


def load_reference(folder: Path, device: torch.device | str = "cpu") -> Any:
    torch.set_num_threads(1)  # other parts run beside this one
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    return model.to(device)


def compared(
    subject: str, reference: Any, answers: Sequence[Answer], tolerance: float, share: float = 1.0
) -> Line:
    """`share` of the tokens must be within the tolerance, and none may be missing or NaN."""
    if not all(answer.sampled for answer in answers):
        return checked(subject, "an answer is empty", False)
    error = float(torch.cat([errors(reference, answer) for answer in answers]).quantile(share))
    which = "" if share == 1 else f"{share:.0%} of "
    result = f"{which}log-probabilities within {error:.2g} of transformers' (limit {tolerance:g})"
    return checked(subject, result, error <= tolerance)


@torch.inference_mode()
def errors(reference: Any, answer: Answer) -> Tensor:
    """How far each log-probability is from the reference's for its token, or for the best token.

    The reference reads the answer's own tokens, so a near tie does not spoil all that follows.
    """
    tokens = [sample.id for sample in answer.sampled]
    ids = torch.tensor([answer.prompt + tokens[:-1]], device=reference.device)
    logits, cache = [], None
    for start in range(0, ids.shape[1], _CHUNK):
        output = reference(ids[:, start : start + _CHUNK], cache=cache, use_cache=True)
        logits.append(output.logits[0, max(len(answer.prompt) - 1 - start, 0) :].float().cpu())
        cache = output.cache
    expected = torch.cat(logits).log_softmax(1)
    actual = torch.tensor([sample.logprob for sample in answer.sampled])
    own = expected[range(len(tokens)), tokens]
    return torch.maximum((actual - own).abs(), (actual - expected.amax(1)).abs())
