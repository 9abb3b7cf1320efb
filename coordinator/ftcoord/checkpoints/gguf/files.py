"""Which of a repository's GGUF files make up the model that was asked for."""

import re
from pathlib import PurePosixPath

from ftcluster.errors import UserError
from ftcoord.checkpoints.contents import has_weights
from ftcoord.checkpoints.repository import Repository

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
# What repositories keep beside their models: vision towers, and the quantiser's statistics.
_NO_MODEL = re.compile(r"mmproj|imatrix(_\w+)?\.gguf$")
_MOST_LISTED = 40


def holds_gguf(repository: Repository) -> bool:
    """A folder with weights that transformers saved is read as such, unless a file is chosen."""
    if repository.choice:
        return True
    is_plain = "config.json" in repository.names and has_weights(repository)
    return not is_plain and bool(_models(repository))


def choose_parts(repository: Repository) -> list[str]:
    """The names of the model's files, in order."""
    name = _choose(repository)
    if not (part := _PART.search(name)):
        return [name]
    count = int(part[2])
    parts = [_PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]
    if missing := [each for each in parts if each not in repository.names]:
        raise repository.lacking(f"lacks the part {missing[0]}", f"copy or fetch all {count} parts")
    return parts or [name]


def _choose(repository: Repository) -> str:
    choice, models = repository.choice, _models(repository)
    if choice and choice in repository.names and not (repository.folder / choice).is_dir():
        return choice
    matches = [name for name in models if not choice or _is_tagged(name, choice)]
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise UserError(f"{repository} has no GGUF file, so it has no {choice} to choose")
    trouble = "several GGUF files" if matches else "no GGUF file"
    trouble += f" for {choice}" if choice else ""
    listed = ", ".join((matches or models)[:_MOST_LISTED])
    cure = "add a colon to `model`, and the end of one's name (such as :Q4_K_M) or all of it"
    if matches:
        raise UserError(f"{repository} has {trouble}; {cure}: {listed}")
    raise repository.lacking(f"has {trouble}", f"{cure}: {listed}")


def _models(repository: Repository) -> list[str]:
    """One name for each model, which for a split one is that of its first part."""
    files = (name for name in repository.names if name.lower().endswith(".gguf"))
    visible = (name for name in files if not PurePosixPath(name).name.startswith("."))
    firsts = {_PART.sub(r"-00001-of-\2", name) for name in visible}
    return sorted(name for name in firsts if not _NO_MODEL.search(name.lower()))


def _is_tagged(name: str, tag: str) -> bool:
    stem = _PART.sub("", name).lower().removesuffix(".gguf")
    return re.search(rf"(^|[-._/]){re.escape(tag.lower())}$", stem) is not None
