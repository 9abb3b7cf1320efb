"""Opens a checkpoint. Whatever is cheap to check comes before the weights are fetched."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ftcluster.errors import UserError
from ftcluster.formats import Floats
from ftcluster.manifest import Manifest
from ftcluster.shards import Role, check_ranks, shards_of
from ftcluster.spec import ModelSpec
from ftcoord.checkpoints import drafts
from ftcoord.checkpoints.fingerprint import fingerprint
from ftcoord.checkpoints.folders import FolderReader
from ftcoord.checkpoints.generation import sampling_defaults
from ftcoord.checkpoints.gguf import GgufReader, holds_gguf
from ftcoord.checkpoints.hub import open_repository
from ftcoord.checkpoints.reader import Located, Reader
from ftcoord.checkpoints.repository import Report, Repository, digest
from ftcoord.checkpoints.tokenizers import Tokenizer, load_tokenizer
from ftcoord.checkpoints.tokenizers.templates import replace_template
from ftcoord.checkpoints.tokenizers.vocabulary import vocabulary_of
from ftcoord.config import Config

log = logging.getLogger(__name__)

_NOTABLE_GROWTH = 0.1


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    manifest: Manifest
    tokenizer: Tokenizer | None
    end_ids: frozenset[int]
    defaults: Mapping[str, float]  # the sampling settings that its makers ask for
    vocabulary: bytes = b""  # for the last stage, which holds outputs to their grammars
    draft: Checkpoint | None = None
    fingerprint: str = ""  # the same for a copy of the model, unlike the manifest's id

    @property
    def manifests(self) -> list[Manifest]:
        return [each.manifest for each in (self, self.draft) if each]


def open_checkpoint(config: Config, report: Report) -> Checkpoint:
    """Fetch what is missing and check it. `report` hears what is going on. Fails with UserError."""
    with _explained():
        repository = open_repository(config.model, config.revision, report)
        reader = _reader(repository)
        described = _resolved(reader.describe(), config)
        generation = reader.generation()
        defaults = sampling_defaults(generation)
        report("loading the tokenizer")
        tokenizer = _tokenizer(config, reader, report)
        if config.chat_template:
            replace_template(tokenizer, config.chat_template)
        draft = _open_draft(config, described, tokenizer, report)
        report(f"checking the tensors of {repository}")
        located = reader.fetch()
        spec, manifest = _resolved(located.spec, config), _manifest(repository, located)
        repository.keep()

    _warn_of_growth(spec, manifest, config.tensor_parallel)
    ends = {*generation.ids("eos_token_id"), *(tokenizer.end_ids if tokenizer else ())}
    end_ids = frozenset(token for token in ends if 0 <= token < spec.vocab_size)
    vocabulary = vocabulary_of(tokenizer, spec.vocab_size, end_ids).encode() if tokenizer else b""
    content = fingerprint(spec, manifest)
    return Checkpoint(spec, manifest, tokenizer, end_ids, defaults, vocabulary, draft, content)


def describe_checkpoint(config: Config) -> ModelSpec:
    """The spec, without fetching the weights."""
    with _explained():
        reader = _unreported_reader(config)
        spec = _resolved(reader.describe(), config)
    if reader.guesses_dtype and config.dtype == "auto":
        log.warning(
            "%s names no dtype, so %s is a guess; if its weights are float32, set `dtype: float32`",
            *(config.name, spec.dtype),
        )
    return spec


def describe_draft(config: Config, model: ModelSpec) -> ModelSpec | None:
    """The draft's spec, if it suits the model. Only the two tokenizers are fetched for that."""
    if not drafts.is_usable(config, model):
        return None
    with _explained():
        ours = _tokenizer(config, _unreported_reader(config), lambda _: None)
    with drafts.named(), _explained():
        settings = drafts.settings(config)
        spec = drafts.as_draft(describe_checkpoint(settings))
        theirs = _draft_tokenizer(config, _unreported_reader(settings))
        drafts.check_vocabulary(model, ours, spec, theirs)
    return spec


def _open_draft(
    config: Config, model: ModelSpec, tokenizer: Tokenizer | None, report: Report
) -> Checkpoint | None:
    if not drafts.is_usable(config, model):
        return None
    with drafts.named():
        settings = drafts.settings(config)
        repository = open_repository(settings.model, settings.revision, report)
        reader = _reader(repository)
        described = drafts.as_draft(_resolved(reader.describe(), settings))
        drafts.check_vocabulary(model, tokenizer, described, _draft_tokenizer(config, reader))
        report(f"checking the tensors of {repository}")
        located = reader.fetch()
        spec = drafts.as_draft(_resolved(located.spec, settings))
        manifest = _manifest(repository, located)
        repository.keep()
    return Checkpoint(spec, manifest, tokenizer=None, end_ids=frozenset(), defaults={})


def _draft_tokenizer(config: Config, draft: Reader) -> Tokenizer | None:
    try:
        return draft.tokenizer(config.trust_remote_code)
    except UserError:
        if config.tokenizer == config.model:
            raise
        return None  # `tokenizer` stands in for one that cannot be read, in the whole family


def _reader(repository: Repository) -> Reader:
    return GgufReader(repository) if holds_gguf(repository) else FolderReader(repository)


def _unreported_reader(config: Config) -> Reader:
    return _reader(open_repository(config.model, config.revision, lambda _: None))


def _tokenizer(config: Config, model: Reader, report: Report) -> Tokenizer | None:
    trusted = config.trust_remote_code
    if config.tokenizer == config.model:
        if not (tokenizer := model.tokenizer(trusted)):
            log.info(
                "%s has no tokenizer, so it serves token ids only; see `tokenizer`", config.name
            )
        return tokenizer
    repository = open_repository(config.tokenizer, "main", report)
    tokenizer = None if repository.choice else load_tokenizer(repository, trusted)
    if tokenizer is None and holds_gguf(repository):
        tokenizer = GgufReader(repository).tokenizer(trusted)
    if tokenizer is None:
        raise UserError(f"{repository} holds no tokenizer; correct `tokenizer`, or leave it out")
    repository.keep()
    return tokenizer


def _manifest(repository: Repository, located: Located) -> Manifest:
    # The layout counts too: a changed config can cut the same files into other tensors.
    layout = Manifest(id="", files=(), tensors=located.tensors).model_dump_json(exclude={"source"})
    version = repository.version([Path(file.path) for file in located.files])
    source = ":".join(filter(None, [repository.name, repository.choice]))
    return Manifest(
        id=digest(version + layout),
        files=tuple(located.files),
        tensors=located.tensors,
        source=source,
    )


def _resolved(spec: ModelSpec, config: Config) -> ModelSpec:
    """The spec under cluster.yaml's settings, unless they do not suit it."""
    quantised = [each for each in spec.formats.values() if not isinstance(each, Floats)]
    if quantised and config.quantization != "none":
        raise UserError(
            f"{config.name} is already quantised ({quantised[0].name}), and rounding it again "
            "would only add errors; remove `quantization`"
        )
    check_ranks(spec, config.tensor_parallel)
    dtype = spec.dtype if config.dtype == "auto" else config.dtype
    return spec.replace(dtype=dtype, quantization=config.quantization)


def _warn_of_growth(spec: ModelSpec, manifest: Manifest, ranks: int) -> None:
    """Quantised weights take about their stored size, but for a few odd shapes and splits."""
    role, growth = Role(range(len(spec.layers)), 0, ranks), {}
    for weight in spec.weights().values():
        if not isinstance(weight.format, Floats):
            shards = shards_of(weight, role).values()
            stored = sum(manifest.locate(shard).nbytes for shard in shards)
            growth[weight.name] = weight.bytes_on(ranks) / stored - 1
    if grown := [name for name, share in growth.items() if share > _NOTABLE_GROWTH]:
        worst = max(grown, key=growth.__getitem__)
        log.warning(
            "%d weights take more in memory than in the checkpoint: %s takes %d%% more",
            *(len(grown), worst, math.ceil(100 * growth[worst])),
        )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
