"""Seeded random matrices in every format, for the op cases and the benchmarks."""

from dataclasses import replace

import numpy as np
import torch

from ftcluster.formats import GgufBlocks, PackedIntegers, Quantised, ScaledBytes, Scheme
from ftcluster.formats.gguf import BLOCK_TYPES

_BYTES = ScaledBytes(values="FP8", tile=(128, 128))
_WORDS = PackedIntegers(layout="gptq", bits=4, group=128)

# Between them, these take every way through the kernels.
FORMATS: dict[str, GgufBlocks | PackedIntegers | ScaledBytes] = {
    **{name: GgufBlocks(type=name) for name in BLOCK_TYPES},
    "awq": _WORDS.replace(layout="awq"),
    "gptq-16": _WORDS.replace(group=16),
    "gptq-32": _WORDS.replace(group=32, scale_dtype="float32"),
    "gptq-ordered": _WORDS.replace(group=64, reordered=True),
    "gptq-int8": _WORDS.replace(bits=8, group=0),
    "packed": _WORDS.replace(
        layout="compressed-tensors", zero_points=False, scale_dtype="bfloat16"
    ),
    "packed-int8": _WORDS.replace(layout="compressed-tensors", bits=8, group=48),
    "fp8": _BYTES,
    "fp8-16": _BYTES.replace(tile=(1, 16)),
    "fp8-32": _BYTES.replace(tile=(32, 32), scale_dtype="bfloat16"),
    "scaled-int8": _BYTES.replace(values="int8", tile=(1, 0)),
}


def random_quantised(
    name: str, rows: int, inputs: int, extreme: bool = False, seed: int = 0
) -> Quantised:
    """Weights of about 1 / √inputs. If `extreme`, a row has only the lowest or highest code."""
    format, random = FORMATS[name], np.random.default_rng(rows + seed)
    planes = {}
    for kind, plane in format.planes((rows, inputs)).items():
        if kind == "groups" and isinstance(format, PackedIntegers):  # uneven, as on one rank
            planes[kind] = random.integers(0, -(-inputs // format.group), plane.shape, np.int32)
        elif isinstance(format, PackedIntegers):
            planes[kind] = random.integers(-(2**31), 2**31, plane.shape, np.int32)
        else:
            planes[kind] = random.integers(0, 256, plane.shape, np.uint8)
    matrix = format.decode(planes, (rows, inputs))  # with wild scales, which are replaced

    scheme, codes = matrix.scheme, matrix.codes
    if extreme:
        values = np.array(scheme.table or range(2**scheme.bits))
        codes = np.full_like(codes, values.argmax())
        codes[::2] = values.argmin()
    if scheme.is_float:
        codes = np.where(codes & 127 == 127, codes - 1, codes)  # no NaN

    def scales(unit: float) -> np.ndarray:
        if scheme.scale_dtype == "exponent":
            exponents = random.integers(-1, 2, matrix.scales.shape) + round(
                np.log2(unit / inputs**0.5)
            )
            return np.asarray(np.exp2(exponents), np.float32)
        values = torch.from_numpy(random.uniform(-2, 2, matrix.scales.shape) * unit / inputs**0.5)
        return values.to(getattr(torch, scheme.scale_dtype)).float().numpy()

    factor = 1 if not scheme.factors else 8 if scheme.nibbles else 40
    minimums = scales(1 / factor) if scheme.minimums else None
    return replace(
        matrix, codes=codes, scales=scales(1 / (factor * _size(scheme))), minimums=minimums
    )


def _size(scheme: Scheme) -> float:
    """Of a typical T[code]."""
    return 100 if scheme.is_float else max(scheme.table, default=2**scheme.bits) / 2
