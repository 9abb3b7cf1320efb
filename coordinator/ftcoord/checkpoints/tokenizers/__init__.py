"""Finds out what kind of tokenizer a repository holds, and fetches and loads it."""

from ftcluster.errors import UserError
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.tokenizers import chatglm, libraries
from ftcoord.checkpoints.tokenizers.base import Tokenizer, explained

__all__ = ["Tokenizer", "load_tokenizer"]

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model")
_COMPANIONS = (
    "additional_chat_templates/tool_use.jinja",
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
    "special_tokens_map.json",
)
_CODE_AND_DATA = (".py", ".json", ".model", ".tiktoken", ".txt", ".spm", ".vocab", ".bpe")


def load_tokenizer(repository: Repository, trust_remote_code: bool) -> Tokenizer | None:
    with explained(str(repository)):
        return _load(repository, trust_remote_code)


def _load(repository: Repository, trust_remote_code: bool) -> Tokenizer | None:
    def fetch(*names: str) -> None:
        repository.fetch([name for name in (*names, *_COMPANIONS) if name in repository.names])

    config = repository.settings("tokenizer_config.json")
    if tokenizer := chatglm.load(repository, config):
        return tokenizer
    code = config.values.get("auto_map") or {}
    has_code = isinstance(code, list) or "AutoTokenizer" in code
    if has_code and trust_remote_code:
        fetch(*(n for n in repository.names if n.endswith(_CODE_AND_DATA) and "/" not in n))
        return libraries.load_with_transformers(repository, config, trust_remote_code=True)
    if "tokenizer.json" in repository.names:
        fetch("tokenizer.json")
        return libraries.read_tokenizer_json(repository.folder, config)
    if has_code:
        raise UserError(
            f"the tokenizer of {repository} is code that comes with it; "
            "read that code, then set `trust_remote_code: true`"
        )
    if any(name in repository.names for name in _VOCABULARIES):
        fetch(*_VOCABULARIES, "merges.txt")
        return libraries.load_with_transformers(repository, config, trust_remote_code=False)
    return None
