import pytest


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.checkpoints import tiny_checkpoint  # transformers is slow to import

    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))
