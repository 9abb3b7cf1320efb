import pytest

from tests.cuda.build import Builder
from tests.cuda.card import Card


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(scope="session")
def emulated_library(builder):
    return builder.plain()


@pytest.fixture
def card(emulated_library, monkeypatch):
    """While this is in use, `CudaOps(0)` runs on the emulator."""
    return Card(emulated_library).install(monkeypatch)
