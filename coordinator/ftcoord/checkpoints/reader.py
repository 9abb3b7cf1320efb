"""What every kind of checkpoint can do. Only `fetch` needs the weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ftcluster.manifest import File, Stored
from ftcluster.spec import ModelSpec
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers import Tokenizer


class Located(NamedTuple):
    spec: ModelSpec  # with the dtype that the checkpoint has
    files: Sequence[File]
    tensors: dict[str, Stored]  # by canonical name


class Reader(ABC):
    guesses_dtype = False  # in `describe`

    @abstractmethod
    def describe(self) -> ModelSpec:
        """The spec, as far as it can be known without the weights. It refuses what it can."""

    @abstractmethod
    def generation(self) -> Settings:
        """The sampling and all the end ids, as generation_config.json spells them."""

    @abstractmethod
    def tokenizer(self, trust_remote_code: bool) -> Tokenizer | None: ...

    @abstractmethod
    def fetch(self) -> Located:
        """Fetch the weights, find every tensor, and check its shape."""
