"""Checkpoints that are a folder with a config: transformers' and FasterTransformer's."""

from ftcluster.records import DTYPE_BYTES
from ftcluster.spec import ModelSpec
from ftcoord.checkpoints import fastertransformer
from ftcoord.checkpoints.contents import read_contents
from ftcoord.checkpoints.families import architecture_of, text_config
from ftcoord.checkpoints.families.common import declared_dtype
from ftcoord.checkpoints.quantisers import Quantiser, quantiser_of
from ftcoord.checkpoints.reader import Located, Reader
from ftcoord.checkpoints.repository import Repository
from ftcoord.checkpoints.settings import Settings
from ftcoord.checkpoints.tokenizers import Tokenizer, load_tokenizer


class FolderReader(Reader):
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._quantiser: Quantiser | None = None
        if fastertransformer.wrote(repository):
            self._config = fastertransformer.read_config(repository)
            self._architecture = fastertransformer.architecture_of(self._config, repository)
        elif "config.json" in repository.names:
            whole = repository.settings("config.json")
            self._config, self._architecture = text_config(whole), architecture_of(whole)
            self._quantiser = quantiser_of(self._config)
        else:
            raise repository.lacking("has no config.json or config.ini", _cure(repository))
        self.guesses_dtype = not declared_dtype(self._config)

    def describe(self) -> ModelSpec:
        return self._architecture.promised_spec(self._quantiser)

    def generation(self) -> Settings:
        generation = self._config  # where older checkpoints keep these settings
        if "generation_config.json" in self._repository.names:
            generation = self._repository.settings("generation_config.json")
        ends = [*self._config.ids("eos_token_id"), *generation.ids("eos_token_id")]
        return Settings({**generation.values, "eos_token_id": ends}, generation.origin)

    def tokenizer(self, trust_remote_code: bool) -> Tokenizer | None:
        return load_tokenizer(self._repository, trust_remote_code)

    def fetch(self) -> Located:
        repository, architecture = self._repository, self._architecture
        if fastertransformer.wrote(repository):
            contents = fastertransformer.read_contents(repository, architecture)
        else:
            contents = read_contents(repository, architecture.needs)
        spec, tensors = architecture.locate(contents, repository.name, self._quantiser)
        if self.guesses_dtype:
            telling = (
                tensors[name].dtype for name in ("layers.0.query.weight", "embedding.weight")
            )
            spec = spec.replace(dtype=next((d for d in telling if d in DTYPE_BYTES), "bfloat16"))
        return Located(spec, contents.files, tensors)


def _cure(repository: Repository) -> str:
    if "adapter_config.json" in repository.names:
        return "it is an adapter, so merge it into its base model first"
    if folders := sorted(name for name in repository.names if name.endswith("-gpu")):
        return f"name its folder {folders[0]}"
    return "name the folder that holds it"
