"""Mistral's tekken.json, through transformers' converter."""

import json
import logging
from typing import Any

from ftcluster.paths import temporary_folder
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers.base import Tokenizer
from ftcoord.checkpoints.tokenizers.chat import ChatTemplate
from ftcoord.checkpoints.tokenizers.libraries import FastTokenizer
from ftcoord.checkpoints.tokenizers.templates import find_template

log = logging.getLogger(__name__)

NAME = "tekken.json"
# The special tokens of the older files, which list none. Otherwise only mistral-common knows them.
_IMPLIED = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def load(repository: Repository, config: Settings) -> Tokenizer:
    tekken = repository.settings(NAME)
    if "special_tokens" not in tekken:
        implied = [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(_IMPLIED)
        ]
        tekken = tekken.updated({"special_tokens": implied})
    with temporary_folder(f"loading the tokenizer of {repository}") as private:
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        path = private / NAME
        path.write_text(json.dumps(tekken.values))
        loaded: Any = convert_tekken_tokenizer(str(path))
    loaded.add_bos_token = True  # as Mistral's own library does, and its models expect

    roles = loaded.special_tokens_map
    template = find_template(repository, config, roles)
    if template is None and isinstance(loaded.chat_template, str):  # mistral-common wrote it
        template = ChatTemplate({"default": loaded.chat_template}, roles)
    if template is None:
        log.warning(
            "%s has no chat template, so it takes plain prompts only; "
            "add a chat_template.jinja, or run `pip install mistral-common`, which can write one",
            repository,
        )
    return FastTokenizer(loaded.backend_tokenizer, [loaded.eos_token_id], template, roles)
