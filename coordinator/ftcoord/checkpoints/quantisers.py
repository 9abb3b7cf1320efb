"""What a config's `quantization_config` says about the formats in a safetensors checkpoint.

The config only lists the formats that may occur. A module has whichever one its tensors fit, or is
plain, so no list of layers to skip has to be understood. Settings for the activations and the KV
cache are not applied: both keep at least the precision that they would get.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ftcluster.formats import Mxfp4, PackedIntegers, ScaledBytes
from ftcluster.formats.quantised import SHORTEST_GROUP
from ftcoord.checkpoints.names import unwrapped
from ftcoord.checkpoints.settings import Settings

QuantisedFormat = Mxfp4 | PackedIntegers | ScaledBytes


class Storage(NamedTuple):
    """How a module's planes are stored."""

    codes: str  # their type, as safetensors names it
    names: Mapping[str, tuple[str, ...]]  # for each plane, what may follow the module's name
    transposed: bool = False


_AWQ_AND_GPTQ = Storage(
    "I32",
    {"weight": ("qweight",), "scales": ("scales",), "zeros": ("qzeros",), "groups": ("g_idx",)},
    transposed=True,
)
_PACKED = Storage(
    "I32",
    {
        "weight": ("weight_packed",),
        "scales": ("weight_scale",),
        "zeros": ("weight_zero_point",),
        "groups": ("weight_g_idx",),
    },
)
_BYTE_NAMES = {"weight": ("weight",), "scales": ("weight_scale_inv", "weight_scale")}
_MXFP4 = Storage("U8", {"weight": ("blocks",), "exponents": ("scales",)})


def storage_of(format: QuantisedFormat) -> Storage:
    if isinstance(format, Mxfp4):
        return _MXFP4
    if isinstance(format, ScaledBytes):
        return Storage("F8_E4M3" if format.values == "FP8" else "I8", _BYTE_NAMES)
    return _PACKED if format.layout == "compressed-tensors" else _AWQ_AND_GPTQ


@dataclass(frozen=True)
class Quantiser:
    formats: list[QuantisedFormat]  # the usual one first
    skipped: list[str]  # patterns for the modules that stay plain

    def skips(self, module: str) -> bool:
        """Only for an estimate, where the tensors are not at hand."""
        return any(re.search(pattern, module) for pattern in self.skipped)


def quantiser_of(config: Settings) -> Quantiser | None:
    if "quantization_config" not in config:
        return None
    settings = config.section("quantization_config")
    formats = settings.choice("quant_method", _METHODS)(settings)
    skipped = [
        _pattern(settings, key, name)
        for key in ("ignore", "ignored_layers", "modules_to_not_convert")
        for name in settings.get(key, list[str], [])
    ]
    if formats == [Mxfp4()]:
        skipped.append(r"^(?!.*\.experts\.)")  # it is only for them
    return Quantiser(formats, skipped)


def _awq(settings: Settings) -> list[QuantisedFormat]:
    settings.require("bits", 4)
    settings.require("zero_point", True)
    for key in ("version", "format"):
        if settings.get(key, str, "gemm").lower() != "gemm":
            raise settings.refusal(key, "only AWQ's gemm layout is supported")
    return [PackedIntegers(layout="awq", bits=4, group=_group(settings, default=128))]


def _gptq(settings: Settings) -> list[QuantisedFormat]:
    settings.require("is_marlin_format", False)
    layouts: dict[str, Literal["gptq", "gptq_v2"]] = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    layout = settings.choice(key, layouts, "gptq")
    overrides = settings.get("dynamic", dict[str, dict[str, Any]], {}).values()
    return [
        PackedIntegers(
            layout=layout,
            bits=_bits(each, "bits"),
            group=_group(each, default=128),
            reordered=each.flag("desc_act", False),
        )
        for each in (settings, *map(settings.updated, overrides))
    ]


def _fp8(settings: Settings) -> list[QuantisedFormat]:
    settings.choice("fmt", {"e4m3": None}, "e4m3")
    tiles = [_tile(settings, "weight_block_size")] if "weight_block_size" in settings else []
    return [ScaledBytes(values="FP8", tile=tile) for tile in (*tiles, (0, 0), (1, 0))]


def _compressed_tensors(settings: Settings) -> list[QuantisedFormat]:
    if settings.values.get("transform_config"):
        raise settings.refusal("transform_config", "rotated weights are not supported")
    if "sparsity_config" in settings:
        settings.section("sparsity_config").choice("format", {"dense": None}, "dense")
    groups = settings.section("config_groups")
    schemes = (groups.section(name) for name in groups.values)
    return [_compressed(scheme, settings) for scheme in schemes if "weights" in scheme]


def _compressed(scheme: Settings, whole: Settings) -> QuantisedFormat:
    packings = {
        "pack-quantized": True,
        "float-quantized": False,
        "int-quantized": False,
        "naive-quantized": False,
    }
    is_packed = (scheme if "format" in scheme else whole).choice("format", packings)
    weights = scheme.section("weights")
    is_float = weights.choice("type", {"int": False, "float": True}, "int")
    strategies = {name: name for name in ("tensor", "channel", "group", "block")}
    strategy = weights.choice(
        "strategy", strategies, "group" if weights.values.get("group_size") else "tensor"
    )
    symmetric = weights.flag("symmetric", True)
    if is_packed and not is_float and strategy in ("channel", "group"):
        return PackedIntegers(
            layout="compressed-tensors",
            bits=_bits(weights, "num_bits"),
            group=_group(weights) if strategy == "group" else 0,
            zero_points=not symmetric,
            reordered=weights.values.get("actorder") in ("group", "dynamic", True),
        )
    if is_packed:
        raise weights.refusal("strategy", "packed weights must be integers, by channel or by group")
    weights.require("num_bits", 8)
    weights.require("symmetric", True)
    if strategy == "block":
        tile = _tile(weights, "block_structure")
    else:
        tile = (0 if strategy == "tensor" else 1, _group(weights) if strategy == "group" else 0)
    return ScaledBytes(values="FP8" if is_float else "int8", tile=tile)


_METHODS: dict[str, Callable[[Settings], list[QuantisedFormat]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": lambda _: [Mxfp4()],
}


def _bits(settings: Settings, key: str) -> Literal[4, 8]:
    bits = settings.get(key, int)
    if bits not in (4, 8):
        raise settings.refusal(key, "only 4 and 8 bits are supported")
    return 4 if bits == 4 else 8


def _group(settings: Settings, default: int | None = None) -> int:
    group = settings.get("group_size", int, default)
    if group != -1 and (group < 1 or group % SHORTEST_GROUP):
        raise settings.refusal("group_size", f"it must be -1 or a multiple of {SHORTEST_GROUP}")
    return max(group, 0)


def _tile(settings: Settings, key: str) -> tuple[int, int]:
    rows, inputs = settings.get(key, tuple[int, int])
    if min(rows, inputs) < 1 or inputs % SHORTEST_GROUP:
        raise settings.refusal(key, f"its width must be a multiple of {SHORTEST_GROUP}")
    return rows, inputs


def _pattern(settings: Settings, key: str, name: str) -> str:
    if not name.startswith("re:"):
        return rf"(^|\.){re.escape(unwrapped(name))}($|\.)"
    try:
        return re.compile(f"^(?:{name.removeprefix('re:')})").pattern
    except re.error as error:
        raise settings.refusal(key, f"that is no regular expression ({error})") from None
