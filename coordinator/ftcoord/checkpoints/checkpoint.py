"""Opens a checkpoint. Whatever is cheap to check comes before the weights are fetched."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ftcluster.errors import UserError
from ftcluster.manifest import Manifest, Stored
from ftcluster.records import Dtype
from ftcluster.spec import ModelSpec
from ftcoord.checkpoints import fastertransformer
from ftcoord.checkpoints.architecture import Architecture
from ftcoord.checkpoints.contents import Contents, read_contents
from ftcoord.checkpoints.families import architecture_of
from ftcoord.checkpoints.families.common import declared_dtype
from ftcoord.checkpoints.generation import sampling_defaults
from ftcoord.checkpoints.hub import open_repository
from ftcoord.checkpoints.repository import Report, Repository, digest
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers import Tokenizer, load_tokenizer
from ftcoord.config import Config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    manifest: Manifest
    tokenizer: Tokenizer | None
    end_ids: frozenset[int]
    defaults: Mapping[str, float]  # the sampling settings that its makers ask for


def open_checkpoint(config: Config, report: Report) -> Checkpoint:
    """Fetch what is missing and check it. `report` hears what is going on. Fails with UserError."""
    with _explained():
        repository = open_repository(config.model, config.revision, report)
        settings, architecture = _read_config(repository)
        generation = repository.settings("generation_config.json")
        defaults = sampling_defaults(generation)
        report("loading the tokenizer")
        tokenizer = _tokenizer(config, repository, report)
        if fastertransformer.wrote(repository):
            contents = fastertransformer.read_contents(repository, architecture)
        else:
            contents = read_contents(repository)
        report(f"checking the tensors of {repository}")
        spec, tensors = architecture.locate(contents, repository.name)
        manifest = _manifest(repository, contents, tensors)
        repository.keep()

    stored = declared_dtype(settings) or manifest.tensors["layers.0.query.weight"].dtype
    spec = _resolved(spec, config, stored)
    ends = {*settings.ids("eos_token_id"), *generation.ids("eos_token_id")}
    ends |= tokenizer.end_ids if tokenizer else set()
    end_ids = frozenset(token for token in ends if 0 <= token < spec.vocab_size)
    return Checkpoint(spec, manifest, tokenizer, end_ids, defaults)


def describe_checkpoint(config: Config) -> ModelSpec:
    """The spec, from the config alone."""
    with _explained():
        _, architecture = _read_config(
            open_repository(config.model, config.revision, lambda _: None)
        )
    return _resolved(architecture.promised_spec(), config, architecture.spec.dtype)


def _read_config(repository: Repository) -> tuple[Settings, Architecture]:
    if fastertransformer.wrote(repository):
        settings = fastertransformer.read_config(repository)
        return settings, fastertransformer.architecture_of(settings, repository)
    if "config.json" in repository.names:
        settings = repository.settings("config.json")
        return settings, architecture_of(settings)
    cure = "name the folder that holds it"
    if "adapter_config.json" in repository.names:
        cure = "it is an adapter, so merge it into its base model first"
    elif folders := sorted(name for name in repository.names if name.endswith("-gpu")):
        cure = f"name its folder {folders[0]}"
    raise UserError(f"{repository} has no config.json or config.ini; {cure}")


def _tokenizer(config: Config, model: Repository, report: Report) -> Tokenizer | None:
    if config.tokenizer == config.model:
        if not (tokenizer := load_tokenizer(model, config.trust_remote_code)):
            log.info("%s has no tokenizer, so it serves token ids only; see `tokenizer`", model)
        return tokenizer
    repository = open_repository(config.tokenizer, "main", report)
    if tokenizer := load_tokenizer(repository, config.trust_remote_code):
        repository.keep()
        return tokenizer
    raise UserError(f"{repository} holds no tokenizer; correct `tokenizer`, or leave it out")


def _manifest(repository: Repository, contents: Contents, tensors: dict[str, Stored]) -> Manifest:
    # The layout counts too: a changed config can cut the same files into other tensors.
    layout = Manifest(id="", files=(), tensors=tensors).model_dump_json()
    version = repository.version([Path(file.path) for file in contents.files])
    return Manifest(id=digest(version + layout), files=tuple(contents.files), tensors=tensors)


def _resolved(spec: ModelSpec, config: Config, stored: Dtype) -> ModelSpec:
    dtype = stored if config.dtype == "auto" else config.dtype
    return spec.replace(dtype=dtype, quantization=config.quantization)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
