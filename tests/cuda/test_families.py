"""Every family on the CUDA kernels, under the emulator."""

import pytest

from ftops.cuda import CudaOps
from tests.checkpoints.support import DATA, PROMPT, assert_close, expected_cases, tiny_variant
from tests.support.checkpoints import TINY_CONFIGS, reference_greedy, reference_scores
from tests.support.gguf_files import EVERY_TYPE, wide_checkpoint, write_gguf
from tests.support.local_model import LocalModel

pytestmark = pytest.mark.slow

_OTHER_PATHS = ["opt-350m", "phi3-longrope", "gemma4_text-shared-cache", "gemma4_text-experts"]


@pytest.mark.parametrize("variant", [*TINY_CONFIGS, *_OTHER_PATHS])
def test_a_family_matches_transformers(card, tmp_path, variant):
    model = LocalModel(tiny_variant(variant, tmp_path), CudaOps(0), max_context=32)
    assert_close(model.greedy(PROMPT[:22], 3), reference_greedy(tmp_path, PROMPT[:22], 3))


@pytest.mark.parametrize("name", ["chatglm-6b-tiny", "chatglm3-tiny"])
def test_chatglm_matches_its_original_code(card, name):
    model = LocalModel(DATA / name, CudaOps(0), max_context=32, dtype="float32")
    prompt, (tokens, logprobs) = expected_cases(name)[1]
    assert_close(model.greedy(prompt, 3), (tokens[:3], logprobs[:3]))


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("llama", "float32", 1e-3), ("llama", "float16", 0.1), ("deepseek_v3", "float16", 0.1)],
)
def test_a_gguf_file_of_every_type_matches_transformers(card, tmp_path, family, dtype, tolerance):
    folder = wide_checkpoint(family, tmp_path / "reference", layers=2)
    path = write_gguf(folder, tmp_path / "model.gguf", EVERY_TYPE)
    scores = LocalModel(path, CudaOps(0), max_context=8, dtype=dtype).scores(PROMPT[:8])
    assert scores == pytest.approx(reference_scores(folder, PROMPT[:8]), abs=tolerance)
