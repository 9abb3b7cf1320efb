"""A GPU that cannot serve is one line that names the cure."""

from types import SimpleNamespace

import pytest

import ftops
import ftops.cuda
import ftops.cuda_device
from ftcluster.errors import UserError
from ftops import library
from ftops.cuda import CudaOps
from tests.cuda.card import Card


@pytest.fixture
def bare_card(monkeypatch):
    return Card().install(monkeypatch)


def test_an_absent_gpu(bare_card):
    with pytest.raises(UserError, match=r"no GPU 3: this process sees 1.*CUDA_VISIBLE_DEVICES"):
        CudaOps(3)


def test_torch_without_cuda(bare_card):
    ftops.cuda_device.torch.version.cuda = None
    with pytest.raises(UserError, match="install a CUDA build of torch"):
        CudaOps(0)


def test_an_old_card(bare_card):
    bare_card.properties.major, bare_card.properties.minor = 7, 5
    with pytest.raises(UserError, match=r"compute capability 7\.5.*need 8\.0"):
        CudaOps(0)


def test_a_build_without_cuda(bare_card, monkeypatch, tmp_path):
    monkeypatch.setattr(ftops, "__path__", [str(tmp_path)])
    library.load.cache_clear()
    with pytest.raises(UserError, match="nvcc"):
        CudaOps(0)


def test_kernels_that_the_driver_cannot_launch(bare_card, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("CUDA: no kernel image is available for execution on the device")

    monkeypatch.setattr(library, "load", lambda name: SimpleNamespace(log_sum_exp=fail))
    with pytest.raises(UserError, match=r"no kernel image.*built for this card"):
        CudaOps(0)
