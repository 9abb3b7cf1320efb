import shutil

import pytest

from ftops.cpu import CpuOps
from tests.checkpoints.mock_hub import MockHub


@pytest.fixture(scope="session")
def ops():
    return CpuOps(1)


@pytest.fixture
def llama(tiny_llama, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(tiny_llama, tmp_path / "llama")


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path) as hub:
        yield hub
