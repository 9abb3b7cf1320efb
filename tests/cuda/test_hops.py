"""Only a GPU, which promises no bits, rounds the stream between stages."""

from array import array

import numpy as np
import pytest

from ftcluster.steps import Row
from ftops.cpu import CpuOps
from ftops.cuda import CudaOps
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_model import LocalModel


@pytest.mark.slow
def test_a_gpu_sends_the_models_dtype_and_a_cpu_float32(card, tmp_path):
    folder, row = tiny_checkpoint("llama", tmp_path), Row(0, 0, array("i", [5, 6]), array("i", [0]))
    models = [
        LocalModel(folder, ops, stages=2, max_context=4, dtype="float16")
        for ops in (CudaOps(0), CpuOps(1))
    ]
    rounded, whole = (model.runners[0].forward([row], None) for model in models)
    assert (rounded.dtype, whole.dtype) == (np.float16, np.float32)
    np.testing.assert_allclose(rounded, whole, atol=0.01 * abs(whole).max())
