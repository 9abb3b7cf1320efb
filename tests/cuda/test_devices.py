"""The emulated card's memory is the host's, which would hide a tensor left on the wrong side.

Here torch's meta device plays the card instead. It computes nothing, but it is another device.
"""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import bias
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ftops.cuda
from ftops.cases import CASES
from ftops.cuda import CudaOps
from tests.cuda.card import Card
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_model import LocalModel

pytestmark = pytest.mark.slow


def devices(*arguments):
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    return {tensor.device.type for tensor in tensors if tensor.ndim}


class OnlyCopiesCross(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return (
                torch.zeros_like(args[0], device="cpu") if args[0].is_meta else op(*args, **kwargs)
            )
        assert op is torch.ops.aten.copy_.default or len(devices(args, kwargs)) < 2, f"{op} mixes"
        return op(*args, **kwargs)


class Kernels:
    def __getattr__(self, name):
        def launch(*arguments):
            assert devices(arguments) == {"meta"}, f"{name} was given a host tensor"

        return launch


@pytest.fixture
def ops(monkeypatch):
    Card(device="meta").install(monkeypatch)
    monkeypatch.setattr(ftops.cuda, "library", SimpleNamespace(load=lambda name: Kernels()))
    mask = bias.causal_lower_right(0, 0)  # torch cannot make one under a dispatch mode
    monkeypatch.setattr(bias, "causal_lower_right", lambda queries, keys: mask)
    with OnlyCopiesCross():
        return CudaOps(0)


def test_a_host_tensor_is_noticed(ops):
    with pytest.raises(AssertionError, match="host tensor"):
        ops.log_sum_exp(torch.zeros(1, 4))
    with OnlyCopiesCross(), pytest.raises(AssertionError, match="mixes"):
        torch.zeros(4, device=ops.device).index_select(0, torch.tensor([1]))


def test_the_check_at_a_workers_start_stays_on_the_card(ops):
    with OnlyCopiesCross():
        for case in CASES:
            if case.small:
                case.run(ops)


@pytest.mark.parametrize(
    ("family", "quantization"), [("gpt2", "int8"), ("bloom", "none"), ("qwen3", "none")]
)
def test_loading_warming_up_and_stepping_stay_on_the_card(ops, tmp_path, family, quantization):
    folder = tiny_checkpoint(family, tmp_path)
    with OnlyCopiesCross():
        settings = {"dtype": "float16", "quantization": quantization}
        LocalModel(folder, ops, stages=2, max_context=4, **settings).greedy([1, 2], 2)
