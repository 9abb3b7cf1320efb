"""Every family on the CUDA kernels, under the emulator."""

import pytest

from ftops.cuda import CudaOps
from tests.checkpoints.support import DATA, PROMPT, assert_close, expected_cases, tiny_variant
from tests.support.checkpoints import TINY_CONFIGS, LocalModel, reference_greedy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("variant", [*TINY_CONFIGS, "opt-350m", "phi3-longrope"])
def test_a_family_matches_transformers(card, tmp_path, variant):
    model = LocalModel(tiny_variant(variant, tmp_path), CudaOps(0), max_context=32)
    assert_close(model.greedy(PROMPT[:22], 3), reference_greedy(tmp_path, PROMPT[:22], 3))


@pytest.mark.parametrize("name", ["chatglm-6b-tiny", "chatglm3-tiny"])
def test_chatglm_matches_its_original_code(card, name):
    model = LocalModel(DATA / name, CudaOps(0), max_context=32, dtype="float32")
    prompt, (tokens, logprobs) = expected_cases(name)[1]
    assert_close(model.greedy(prompt, 3), (tokens[:3], logprobs[:3]))
