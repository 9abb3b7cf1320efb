"""Tokenizers that a library runs: `tokenizers` for speed, and transformers for all other kinds."""

import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tokenizers

from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers.base import Tokenizer
from ftcoord.checkpoints.tokenizers.chat import ChatTemplate

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_FLAGS = {"single_word", "lstrip", "rstrip", "normalized", "special"}


class FastTokenizer(Tokenizer):
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        end_ids: Iterable[int],
        template: ChatTemplate | None,
        size: int = 0,
    ) -> None:
        """`size` is needed only where the ids have gaps."""
        self._backend = backend
        backend.no_truncation()  # a file may carry these two over from training
        backend.no_padding()
        added = backend.get_added_tokens_decoder()
        special = {number: token.content for number, token in added.items() if token.special}
        size = max(size, backend.get_vocab_size(), max(added, default=0) + 1)
        super().__init__(size, special, end_ids, template)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _text(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""


class PythonTokenizer(Tokenizer):
    """A transformers tokenizer that is written in Python, as a checkpoint's own code often is."""

    def __init__(self, backend: Any, end_ids: Iterable[int], template: ChatTemplate | None) -> None:
        self._backend = backend
        special = {n: t.content for n, t in backend.added_tokens_decoder.items() if t.special}
        super().__init__(len(backend), special, end_ids, template)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Not `encode`: it calls padding methods, whose older signatures such code often overrides.
        ids = self._backend.convert_tokens_to_ids(self._backend.tokenize(text))
        return list(
            self._backend.build_inputs_with_special_tokens(ids) if add_special_tokens else ids
        )

    def _text(self, ids: list[int]) -> str:
        try:
            return str(self._backend.decode(ids, clean_up_tokenization_spaces=False))
        except Exception:  # such code may fail on part of a character, or on a gap in its ids
            return "\N{REPLACEMENT CHARACTER}"

    def _piece(self, token: int) -> str | bytes:
        try:
            piece = self._backend.convert_ids_to_tokens(token)
        except Exception:
            return ""
        return piece if isinstance(piece, str | bytes) else ""


def read_tokenizer_json(folder: Path, config: Settings) -> Tokenizer:
    """Going round AutoTokenizer, which imports torch, saves seconds and hundreds of megabytes."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    listed = config.get("added_tokens_decoder", dict[int, dict[str, Any]], {})
    for _, token in sorted(listed.items()):
        flags = {flag: token[flag] for flag in _TOKEN_FLAGS & token.keys()}
        backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])

    older = {} if listed else Settings.read(folder / "special_tokens_map.json").values
    values = {**config.values, **older}
    roles = {role: _content(values[role]) for role in _ROLES if values.get(role)}
    extra = values.get("extra_special_tokens") or values.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        roles |= {role: _content(token) for role, token in extra.items()}
    named = [*roles.values(), *(map(_content, extra) if isinstance(extra, list) else ())]
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in named if text not in known])

    end = backend.token_to_id(roles["eos_token"]) if "eos_token" in roles else None
    return FastTokenizer(backend, [] if end is None else [end], _template(folder, config, roles))


def load_with_transformers(
    repository: Repository, config: Settings, trust_remote_code: bool
) -> Tokenizer:
    """transformers imports a copy of the checkpoint's code, made with no lock or atomic rename.

    In a folder that processes share, one could import the half that another has written so far.
    The lock is for what that code itself may write.
    """
    from transformers import AutoTokenizer, dynamic_module_utils

    folder, inert = repository.folder, _inert_config(repository.folder)
    lock = repository.locked() if trust_remote_code else nullcontext()
    with lock, tempfile.TemporaryDirectory(prefix="ftcoord-modules-") as private:
        vars(dynamic_module_utils)["HF_MODULES_CACHE"] = private
        loaded: Any = AutoTokenizer.from_pretrained(
            folder, config=inert, trust_remote_code=trust_remote_code, local_files_only=True
        )
    roles = {role: str(token) for role, token in loaded.special_tokens_map.items()}
    end_ids = [] if loaded.eos_token_id is None else [loaded.eos_token_id]
    template = _template(folder, config, roles)
    if isinstance(backend := getattr(loaded, "backend_tokenizer", None), tokenizers.Tokenizer):
        return FastTokenizer(backend, end_ids, template)
    return PythonTokenizer(loaded, end_ids, template)


def _inert_config(folder: Path) -> Any:
    """Given no config, AutoTokenizer would load one, and run the checkpoint's config class."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    model_type = Settings.read(folder / "config.json").get("model_type", str, "")
    return CONFIG_MAPPING[model_type]() if model_type in CONFIG_MAPPING else PreTrainedConfig()


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _template(folder: Path, config: Settings, roles: dict[str, str]) -> ChatTemplate | None:
    listed = config.values.get("chat_template") or []
    variants = (
        {"default": listed}
        if isinstance(listed, str)
        else {variant["name"]: variant["template"] for variant in listed}
    )
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    for variant, name in files.items():
        if (folder / name).exists():
            variants[variant] = (folder / name).read_text(encoding="utf-8")
    return ChatTemplate(variants, roles) if "default" in variants else None
