"""Loads a usual tokenizer.json to the same effect as AutoTokenizer, which would import torch.

For SmolLM2 this takes 0.1 s of CPU time and 33 MiB, and AutoTokenizer 3.6 s and 294 MiB with its
imports (transformers 5.27). Whatever is not usual is left to transformers.
"""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken

from ftcluster.text import read_text
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers.base import Tokenizer
from ftcoord.checkpoints.tokenizers.classes import class_of
from ftcoord.checkpoints.tokenizers.libraries import FastTokenizer
from ftcoord.checkpoints.tokenizers.templates import find_template

_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_GROUPS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")
_TOKEN_FLAGS = {"single_word", "lstrip", "rstrip", "normalized", "special"}
# The other settings with which transformers changes the ids.
_UNUSUAL = ("fast_tokenizer_files", "fix_mistral_regex", "init_inputs", "split_special_tokens")


def load(repository: Repository, config: Settings) -> Tokenizer | None:
    """None, unless the result is sure to be transformers'."""
    text = read_text(repository.folder / "tokenizer.json")
    kind = class_of(config, repository.settings("config.json"), text)
    if kind is None or any(config.values.get(key) for key in _UNUSUAL):
        return None
    backend = stored = tokenizers.Tokenizer.from_str(text)

    values = {"pad_token": (stored.padding or {}).get("pad_token"), **kind.defaults}
    values |= config.values
    if "added_tokens_decoder" in config:
        listed = config.get("added_tokens_decoder", dict[int, dict[str, Any]])
        added = {number: _added_token(token) for number, token in listed.items()}
    else:  # two files of an older layout count only here
        added = stored.get_added_tokens_decoder()
        values |= repository.settings("special_tokens_map.json").values
        if not added.keys() >= set(repository.settings("added_tokens.json").values.values()):
            return None

    if kind.build:
        if not _is_plain_bpe(stored):
            return None
        backend = _bare(stored)
        backend.post_processor = stored.post_processor if kind.frames else None
        kind.build(backend, Settings(values, config.origin))
    backend.add_tokens([added[number] for number in sorted(added)])

    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    plain = [values[role] for role in _ROLES if isinstance(values.get(role), str)]
    backend.add_special_tokens([each for each in plain if each not in known])
    roles = _roles(values)
    named = {*roles.values(), *_listed(config.values), *_listed(values)}
    tokens = backend.get_added_tokens_decoder()
    special = {token.content: number for number, token in tokens.items() if token.special}
    if not named <= special.keys():
        return None
    if kind.resets_special and any(
        tokens[special[each]] != AddedToken(each, special=True) for each in named
    ):
        return None

    end_ids = [special[roles["eos_token"]]] if "eos_token" in roles else []
    return FastTokenizer(backend, end_ids, find_template(repository, config, roles), roles)


def _is_plain_bpe(stored: tokenizers.Tokenizer) -> bool:
    """Merges are read differently under a prefix, so it cannot be taken off afterwards."""
    model = stored.model
    return isinstance(model, tokenizers.models.BPE) and not model.continuing_subword_prefix


def _bare(stored: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A tokenizer of nothing but the vocabulary and the merges, which it takes from `stored`."""
    model = stored.model
    model.dropout = model.unk_token = model.end_of_word_suffix = None
    model.byte_fallback = model.fuse_unk = model.ignore_merges = False
    return tokenizers.Tokenizer(model)


def _added_token(token: Mapping[str, Any]) -> AddedToken:
    flags = {flag: token[flag] for flag in _TOKEN_FLAGS & token.keys()}
    return AddedToken(token["content"], **flags)


def _roles(values: Mapping[str, Any]) -> dict[str, str]:
    """The tokens that have a name, such as eos_token or image_token."""
    roles = {key: value for key, value in values.items() if key.endswith("_token")}
    for group in _GROUPS:
        if isinstance(values.get(group), dict):
            roles |= values[group]
    tokens = {role: token for role, token in roles.items() if isinstance(token, str | dict)}
    return {role: _content(token) for role, token in tokens.items() if token}


def _listed(values: Mapping[str, Any]) -> list[str]:
    """The special tokens that have none."""
    groups = [values[group] for group in _GROUPS if isinstance(values.get(group), list)]
    return [_content(token) for group in groups for token in group]


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
