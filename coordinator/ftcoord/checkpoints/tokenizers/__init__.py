"""Finds out what kind of tokenizer a repository holds, and fetches and loads it."""

import logging
import re

from ftcluster.errors import UserError
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.tokenizers import auto, chatglm, fast_start, tekken
from ftcoord.checkpoints.tokenizers.base import Tokenizer, explained
from ftcoord.checkpoints.tokenizers.classes import code_classes
from ftcoord.checkpoints.tokenizers.templates import TEMPLATE_FILES

__all__ = ["Tokenizer", "load_tokenizer"]

log = logging.getLogger(__name__)

_VOCABULARIES = ("tokenizer.model", "vocab.json", "spiece.model", "tiktoken.model")
_COMPANIONS = (
    *TEMPLATE_FILES.values(),
    "added_tokens.json",
    "config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
_CODE_AND_DATA = (".py", ".json", ".model", ".tiktoken", ".txt", ".spm", ".vocab", ".bpe")
_PART_OF_A_TOKENIZER = re.compile(r"tokenizer|tekken|tiktoken|vocab|merges")


def load_tokenizer(repository: Repository, trust_remote_code: bool) -> Tokenizer | None:
    with explained(str(repository)):
        return _load(repository, trust_remote_code)


def _load(repository: Repository, trust_remote_code: bool) -> Tokenizer | None:
    def fetch(*names: str) -> list[str]:
        present = repository.names
        wanted = [name for name in dict.fromkeys([*names, *_COMPANIONS]) if name in present]
        repository.fetch(wanted)
        return wanted

    config = repository.settings("tokenizer_config.json")
    if tokenizer := chatglm.load(repository, config):
        return tokenizer
    has_code = bool(code_classes(config))
    if has_code and trust_remote_code:
        names = fetch(*(n for n in repository.names if n.endswith(_CODE_AND_DATA) and "/" not in n))
        return auto.load(repository, config, names, trust_remote_code=True)
    if "tokenizer.json" in repository.names:
        names = fetch("tokenizer.json", *config.get("fast_tokenizer_files", list[str], []))
        tokenizer = fast_start.load(repository, config)
        return tokenizer or auto.load(repository, config, names, trust_remote_code=False)
    if has_code:
        raise UserError(
            f"the tokenizer of {repository} is code that comes with it; "
            "read that code, then set `trust_remote_code: true`"
        )
    if any(name in repository.names for name in _VOCABULARIES):
        names = fetch(*_VOCABULARIES, "merges.txt")
        return auto.load(repository, config, names, trust_remote_code=False)
    if tekken.NAME in repository.names:
        fetch(tekken.NAME)
        return tekken.load(repository, config)
    if parts := sorted(filter(_PART_OF_A_TOKENIZER.search, repository.names)):
        log.warning(
            "%s has %s, but no vocabulary that can be loaded, such as tokenizer.json",
            repository,
            ", ".join(parts),
        )
    return None
