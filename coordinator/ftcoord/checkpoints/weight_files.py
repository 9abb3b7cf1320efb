"""Which of a folder's files hold its weights."""

from collections.abc import Callable
from typing import NamedTuple

from ftcluster.errors import UserError
from ftcoord.checkpoints.repository import Repository

_FORMATS = ("model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"
# In transformers' order of preference.
USUAL_NAMES = tuple(name + ending for name in _FORMATS for ending in ("", _INDEX))


class WeightFiles(NamedTuple):
    """One whole file, or the shards of an index."""

    name: str
    shard_of: dict[str, str]  # by tensor; empty for a whole file

    def files(self, wanted: Callable[[str], bool] = lambda _: True) -> list[str]:
        if not self.name.endswith(_INDEX):
            return [self.name]
        return sorted({shard for tensor, shard in self.shard_of.items() if wanted(tensor)})


def choose_weights(repository: Repository) -> tuple[WeightFiles, WeightFiles | None]:
    """The files that transformers would read, and a second set that may be the one that was meant.

    To save a model over another, transformers deletes the old shards, but neither the old index nor
    the old whole file. So an index without its shards is a leftover, and one with them is a rival.
    """
    if named := repository.settings("config.json").optional("transformers_weights", str):
        return _open(repository, named), None
    name = next((name for name in USUAL_NAMES if name in repository.names), None)
    if name is None:
        raise repository.lacking(
            f"has no {' or '.join(_FORMATS)}, whole or in shards",
            "name a checkpoint that transformers saved, or a GGUF file",
        )
    chosen = _open(repository, name)
    if name + _INDEX not in repository.names:
        return chosen, None
    try:
        rival = _open(repository, name + _INDEX)
    except UserError:  # what cannot be read is no second set of weights
        return chosen, None
    shards = set(rival.files())
    is_complete = shards - {name} and shards.issubset(repository.names)
    return chosen, rival if is_complete else None


def _open(repository: Repository, name: str) -> WeightFiles:
    if not name.endswith(_INDEX):
        return WeightFiles(name, {})
    return WeightFiles(name, repository.settings(name).get("weight_map", dict[str, str]))
