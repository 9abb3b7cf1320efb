"""From a model's name to its spec, its tokenizer and the place of every tensor.

hub.py finds the files, and a Reader takes them apart: gguf/, or folders.py. For a folder, families/
reads the config, contents.py finds the stored tensors, and quantisers.py says which belong
together. architecture.py gives them their canonical names. No value is converted on the way.
"""

from ftcoord.checkpoints.checkpoint import (
    Checkpoint,
    describe_checkpoint,
    describe_draft,
    open_checkpoint,
)
from ftcoord.checkpoints.tokenizers import Tokenizer

__all__ = ["Checkpoint", "Tokenizer", "describe_checkpoint", "describe_draft", "open_checkpoint"]
