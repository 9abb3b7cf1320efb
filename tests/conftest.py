import os

import pytest

# The references are small, and torch's spinning threads would take the daemons' cores.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.checkpoints import tiny_checkpoint  # transformers is slow to import

    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))
