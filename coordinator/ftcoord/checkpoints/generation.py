"""The sampling that a model's makers ask for, in generation_config.json."""

import logging

from ftcluster.sampling import RANGES
from ftcoord.checkpoints.settings import Settings

log = logging.getLogger(__name__)

# Settings that are not applied, and the value at which each does nothing.
_NOT_APPLIED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


def sampling_defaults(generation: Settings) -> dict[str, float]:
    """As in transformers, the settings of a draw count only beside do_sample."""
    for key, idle in _NOT_APPLIED.items():
        if key in generation and generation.values[key] != idle:
            log.warning("%s sets %s, which is not applied to requests", generation.origin, key)
    asked: dict[str, float | None] = {}
    if "repetition_penalty" in generation:
        asked["repetition_penalty"] = generation.number("repetition_penalty")
    if generation.flag("do_sample", False):
        temperature = generation.between("temperature", 0, 1000)
        asked["temperature"] = 1.0 if temperature is None else temperature
        asked["top_k"] = generation.optional("top_k", int)  # some files write -1 for no limit
        asked["top_p"] = generation.between("top_p", 0, 1)
        asked["min_p"] = generation.between("min_p", 0, 1)
    return {name: RANGES[name].nearest(value) for name, value in asked.items() if value is not None}
