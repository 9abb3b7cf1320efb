import os
import signal

import pytest

# The references are small, and torch's spinning threads would take the daemons' cores.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.checkpoints import tiny_checkpoint  # transformers is slow to import

    return tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))
