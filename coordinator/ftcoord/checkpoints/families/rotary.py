"""Folds a config's rotary settings into fixed tables of frequencies."""

import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcluster.spec import Rotary
from ftcoord.checkpoints.settings import Settings

log = logging.getLogger(__name__)

Frequencies = NDArray[np.float64]


class Table(NamedTuple):
    frequencies: Frequencies
    max_positions: int  # up to which the table holds
    scale: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    long_after: int = 0


def frequencies(base: float, channels: int) -> Frequencies:
    return base ** -(np.arange(0, channels, 2) / channels)


def rotary(table: Frequencies, *, adjacent: bool, scale: float = 1.0) -> Rotary:
    stride = 1 if adjacent else len(table)
    return Rotary(frequencies=tuple(table.tolist()), stride=stride, scale=scale)


def read_rotary(
    config: Settings,
    head_size: int,
    *,
    adjacent: bool = False,
    share: float | None = None,
    base: float = 10_000,
    renamed: Mapping[str, str] = {},
) -> tuple[Rotary, int]:
    """The table and the positions that it serves, from the old layout of the settings or the new.

    `share` is the part of a head that turns unless the config says otherwise. It is None for a
    family that always turns the whole head. `renamed` has a family's own names for rope types.
    """
    rope = rope_settings(config)
    channels = head_size
    if rope.values["rope_type"] != "proportional":  # which stills a share of the pairs instead
        turned = rope.number("partial_rotary_factor", share or 1.0)
        channels = int(head_size * turned)
        if turned > 1 or (share is None and turned != 1) or channels % 2 or not channels:
            reason = f"this model cannot turn {channels} channels"
            raise rope.refusal("partial_rotary_factor", reason)
    scalings = _SCALINGS | {old: _SCALINGS[new] for old, new in renamed.items()}
    scaling = rope.choice("rope_type", scalings, "default")
    plain = frequencies(rope.number("rope_theta", base), channels)
    unscaled = Table(plain, rope.size("max_position_embeddings"))
    try:
        table = scaling(rope.over({"rope_theta": base}), unscaled)
    except (ArithmeticError, ValueError):  # as with a logarithm to the base 1
        raise rope.refusal("rope_type", "its other settings give no frequencies") from None
    usual = rotary(table.frequencies, adjacent=adjacent, scale=table.scale)
    whole = usual.replace(long_frequencies=table.long_frequencies, long_after=table.long_after)
    return whole, table.max_positions


def rope_settings(config: Settings) -> Settings:
    """The config with its nested rotary settings on top."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    nested = config.get(key, dict[str, Any], {})
    if any(isinstance(value, dict) for value in nested.values()):
        raise config.refusal(key, "rotary settings that differ by layer are not supported")
    values = {"rope_type": nested.get("type"), **config.values, **nested}
    if _ORIGINAL in config:  # for this key alone, transformers prefers the outer value
        values[_ORIGINAL] = config.values[_ORIGINAL]
    return Settings(values, config.origin)


def yarn_gain(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _proportional(rope: Settings, plain: Table) -> Table:
    pairs = len(plain.frequencies)
    turns = np.arange(pairs) < int(rope.number("partial_rotary_factor", 1.0) * pairs)
    return plain._replace(frequencies=plain.frequencies * turns / rope.number("factor", 1.0))


def _linear(rope: Settings, plain: Table) -> Table:
    return plain._replace(frequencies=plain.frequencies / rope.number("factor"))


def _llama3(rope: Settings, plain: Table) -> Table:
    turns = plain.frequencies * rope.size(_ORIGINAL, default=plain.max_positions) / math.tau
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    slowed = np.interp(turns, [low, high], [1 / rope.number("factor"), 1])
    return plain._replace(frequencies=plain.frequencies * slowed)


def _yarn(rope: Settings, plain: Table) -> Table:
    original = rope.size(_ORIGINAL, default=plain.max_positions)
    factor = rope.number("factor", plain.max_positions / original)
    pairs, base = len(plain.frequencies), rope.number("rope_theta", 10_000)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(original / (turns * math.tau), base)

    gain = partial(yarn_gain, factor)
    if "attn_factor" in rope:
        log.warning("%s sets attn_factor, which is ignored, as in transformers", rope.origin)

    low = pair_that_makes(rope.get("beta_fast", float, 0) or 32)
    high = pair_that_makes(rope.get("beta_slow", float, 0) or 1)
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)

    over, under = rope.get("mscale", float, 0), rope.get("mscale_all_dim", float, 0)
    scale = rope.number("attention_factor", gain(over) / gain(under) if over and under else gain(1))
    reach = max(plain.max_positions, round(original * factor))
    return Table(plain.frequencies * (1 - ramp + ramp / factor), reach, scale)


def _longrope(rope: Settings, plain: Table) -> Table:
    original = rope.size(_ORIGINAL, default=plain.max_positions)
    factor = max(rope.number("factor", plain.max_positions / original), 1)
    scale = rope.number("attention_factor", math.sqrt(1 + math.log(factor, original)))

    def divided(key: str) -> Frequencies:
        divisors = rope.get(key, list[float])
        if len(divisors) != len(plain.frequencies) or min(divisors) <= 0:
            raise rope.refusal(key, f"it needs {len(plain.frequencies)} positive values")
        return plain.frequencies / np.array(divisors, np.float64)

    short, long = divided("short_factor"), tuple(divided("long_factor").tolist())
    return Table(short, max(plain.max_positions, original), scale, long, original)


_ORIGINAL = "original_max_position_embeddings"
_SCALINGS: dict[str, Callable[[Settings, Table], Table]] = {
    "default": lambda _, plain: plain,
    "dynamic": lambda _, plain: plain,  # it changes nothing up to max_position_embeddings
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
