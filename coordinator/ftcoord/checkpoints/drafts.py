"""What a `draft_model` must be, and how it is loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ftcluster.errors import UserError
from ftcluster.formats import Floats
from ftcluster.spec import ModelSpec
from ftcoord.checkpoints.tokenizers import Tokenizer
from ftcoord.config import Config

log = logging.getLogger(__name__)

# Models of one family differ in a few added tokens. A wrong guess at one of them does no harm.
_MOST_DIFFERING = 0.01
_FEWEST_POSITIONS = 64


def is_usable(config: Config, model: ModelSpec) -> bool:
    if config.draft_model and model.is_recurrent:
        log.warning("draft_model is left out, since a recurrent state cannot be rolled back")
    return bool(config.draft_model) and not model.is_recurrent


def settings(config: Config) -> Config:
    """Those that would serve the draft as a model of its own."""
    shared = {key: getattr(config, key) for key in ("dtype", "trust_remote_code", "cache_dir")}
    return Config.model_validate({"model": config.draft_model, **shared})


def as_draft(spec: ModelSpec) -> ModelSpec:
    """Its errors cost only acceptance, so it is quantised unless it already is."""
    if spec.is_recurrent or spec.prefix_marks or spec.max_positions < _FEWEST_POSITIONS:
        raise UserError(
            "a draft needs plain causal attention, with no recurrent layers, and a context of at "
            f"least {_FEWEST_POSITIONS} tokens; choose another"
        )
    if all(isinstance(format, Floats) for format in spec.formats.values()):
        return spec.replace(quantization="int5")
    return spec


def check_vocabulary(
    model: ModelSpec, ours: Tokenizer | None, draft: ModelSpec, theirs: Tokenizer | None
) -> None:
    cure = "choose a small model of the same family"
    if not (ours and theirs):
        if draft.vocab_size != model.vocab_size:
            raise UserError(
                f"it has {draft.vocab_size} token ids and the model {model.vocab_size}; {cure}"
            )
        return
    ids = range(max(ours.size, theirs.size))
    differing = [token for token in ids if ours.token_bytes(token) != theirs.token_bytes(token)]
    if len(differing) > _MOST_DIFFERING * len(ids):
        token = differing[len(differing) // 2]
        own, other = (each.token_bytes(token).decode(errors="replace") for each in (theirs, ours))
        raise UserError(
            f"its vocabulary differs from the model's in {len(differing)} of {len(ids)} tokens "
            f"(id {token} is {own!r}, not {other!r}); {cure}"
        )


@contextmanager
def named() -> Iterator[None]:
    """Say which of the two models an error is about."""
    try:
        yield
    except UserError as error:
        error.args = (f"draft_model: {error}",)
        raise
