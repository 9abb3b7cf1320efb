"""GGUF files, which hold a model's settings and tokenizer beside its weights.

files.py chooses among a repository's files, header.py reads one, architectures.py maps the keys
and names onto a ModelSpec, and reader.py puts them together.
"""

from ftcoord.checkpoints.gguf.files import holds_gguf
from ftcoord.checkpoints.gguf.reader import GgufReader

__all__ = ["GgufReader", "holds_gguf"]
