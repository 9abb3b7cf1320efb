"""Has transformers load a tokenizer: every kind that the fast start leaves."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import tokenizers

from ftcluster.paths import temporary_folder
from ftcluster.text import read_text
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers.base import Tokenizer
from ftcoord.checkpoints.tokenizers.classes import GENERIC, code_classes
from ftcoord.checkpoints.tokenizers.libraries import FastTokenizer, PythonTokenizer
from ftcoord.checkpoints.tokenizers.templates import find_template

_TEXT = (".jinja", ".json", ".py", ".tiktoken", ".txt")


def load(
    repository: Repository, config: Settings, names: Collection[str], trust_remote_code: bool
) -> Tokenizer:
    """`names` are the files that it may need. The lock is for what its code may write."""
    lock = repository.locked() if trust_remote_code else nullcontext()
    with lock, _private_copy(repository.folder, names) as folder:
        options = {"local_files_only": True, "trust_remote_code": trust_remote_code}
        if code_classes(config) and not trust_remote_code:
            loaded = _stand_in(config).from_pretrained(folder, **options)
        else:
            from transformers import AutoTokenizer

            # mistral-common's backend, if that is installed, would not read a template's marks.
            model = _inert_config(repository.settings("config.json"))
            loaded = AutoTokenizer.from_pretrained(
                folder, config=model, mistral_format=False, **options
            )
        end_ids = [] if loaded.eos_token_id is None else [loaded.eos_token_id]
        template = find_template(repository, config, loaded.special_tokens_map)
        if isinstance(backend := getattr(loaded, "backend_tokenizer", None), tokenizers.Tokenizer):
            return FastTokenizer(backend, end_ids, template, loaded.special_tokens_map)
        return PythonTokenizer(loaded, end_ids, template)


@contextmanager
def _private_copy(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """The folder, with the text files among `names` in the plain UTF-8 that transformers needs.

    transformers imports its own copy of a checkpoint's code, made with no lock or atomic rename. In
    a folder that processes share, one could import the half that another has written so far.
    """
    with temporary_folder(f"loading the tokenizer in {folder}") as private:
        from transformers import dynamic_module_utils

        # It would log a missing package before it raises an error about the same.
        logging.getLogger(dynamic_module_utils.__name__).setLevel(logging.ERROR)
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")  # or it keeps a copy of all that it reads
        vars(dynamic_module_utils)["HF_MODULES_CACHE"] = str(private / "modules")
        copy = private / "tokenizer"
        copy.mkdir()
        for path in folder.iterdir():
            if path.name in names and path.suffix in _TEXT and path.is_file():
                text = read_text(path, errors="surrogateescape")  # it may be of no use at all
                if path.name == "merges.txt":  # whose reader takes any blank for a broken merge
                    lines = (line.strip(" ") for line in text.split("\n"))
                    text = "\n".join(filter(None, lines))
                (copy / path.name).write_bytes(text.encode(errors="surrogateescape"))
            else:
                (copy / path.name).symlink_to(path.absolute())
        yield copy


def _stand_in(config: Settings) -> Any:
    """The class for a tokenizer.json whose code is not to be run. AutoTokenizer may refuse it."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    declared = tokenizer_class_from_name(config.get("tokenizer_class", str, GENERIC))
    return declared or tokenizer_class_from_name(GENERIC)


def _inert_config(model: Settings) -> Any:
    """Given no config, AutoTokenizer would load one, and run the checkpoint's config class."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    model_type = model.get("model_type", str, "")
    inert = CONFIG_MAPPING[model_type]() if model_type in CONFIG_MAPPING else PreTrainedConfig()
    for key in ("model_type", "model_name", "tokenizer_class"):  # all that it chooses a class by
        if key in model:
            setattr(inert, key, model.get(key, str))
    return inert
