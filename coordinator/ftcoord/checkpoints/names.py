"""From the name by which a family asks for a tensor, to the tensor in a checkpoint."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# Where a checkpoint that has other towers keeps its language model.
_WRAPPER = re.compile(r"^(language_model\.model|model\.language_model)\.|^language_model\.")
_INDEX = re.compile(r"\[(\d+)\]")


def unwrapped(name: str) -> str:
    """As a checkpoint of the language model alone would spell it."""
    return _WRAPPER.sub(lambda match: "model." if match[1] else "", name)


class Place(NamedTuple):
    name: str  # in the checkpoint
    member: int | None  # of a stack


class Names:
    """A wanted name is a module's and an ending, as in `mlp.up_proj.weight`.

    `experts[3].weight` is a member of the stack `experts.weight`. A tensor that is no module's
    has no `.weight`, and its companions are joined to it as in `up_proj_bias`.
    """

    def __init__(self, stored: Mapping[str, str]) -> None:
        """`stored` has the checkpoint's names, by how the family spells them."""
        self._stored = stored
        self._modules = {*stored, *(name.rpartition(".")[0] for name in stored)}

    def place(self, wanted: str) -> Place | None:
        member = None
        if index := _INDEX.search(wanted):
            wanted, member = wanted.replace(index[0], ""), int(index[1])
        module, _, ending = wanted.rpartition(".")
        bare = module + f"_{ending}".removeprefix("_weight")
        name = self._stored.get(wanted) or self._stored.get(bare)
        return Place(name, member) if name else None

    def has_module(self, module: str) -> bool:
        return _INDEX.sub("", module) in self._modules
