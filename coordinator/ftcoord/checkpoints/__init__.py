"""From a model's name to its spec, its tokenizer and the place of every tensor.

hub.py finds the files, families/ reads the config, contents.py finds the stored tensors, and
architecture.py gives them their canonical names. No value is converted or copied on the way.
"""

from ftcoord.checkpoints.checkpoint import (
    Checkpoint,
    describe_checkpoint,
    open_checkpoint,
)
from ftcoord.checkpoints.tokenizers import Tokenizer

__all__ = ["Checkpoint", "Tokenizer", "describe_checkpoint", "open_checkpoint"]
