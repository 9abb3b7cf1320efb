"""Tiny quantised checkpoints in safetensors. Each leaves the dequantised values as a reference.

compressed-tensors' own code writes its formats. AWQ's, GPTQ's and FP8's come from `packing`.
"""

import json
from functools import partial

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

from tests.support.packing import awq, fp8, gptq, largest, write_packed


def _compressed(weight, packing, args):
    tile = {
        "tensor": (0, 0),
        "channel": (1, 0),
        "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]
    low, high = -largest(-weight, *tile), largest(weight, *tile)
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    scales, zeros = calculate_qparams(low, high, args)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(packing)
    given = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
    stored = compressor.compress(given, scheme)
    return stored, compressor.decompress(dict(stored), scheme)["weight"].float()


def compressed(packing, **settings):
    args = QuantizationArgs(**settings)
    group = {"targets": ["Linear"], "weights": json.loads(args.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": packing, "ignore": ["lm_head"]}
    config["config_groups"] = {"group_0": group}
    return config, partial(_compressed, packing=packing, args=args)


METHODS = {
    "awq": awq(64),
    "gptq": gptq(4, 128),
    "gptq-by-row-v2": gptq(4, -1, version="gptq_v2"),
    "gptq-8": gptq(8, 32),
    "gptq-activation-order": gptq(4, 64, scattered=True),
    "packed-4": compressed("pack-quantized", num_bits=4, group_size=128),
    "packed-4-asymmetric": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "packed-8": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "compressed-int8": compressed("int-quantized", strategy="channel"),
    "compressed-fp8": compressed("float-quantized", type="float", strategy="tensor"),
    "compressed-fp8-channel": compressed("float-quantized", type="float", strategy="channel"),
    "compressed-fp8-block": compressed(
        "float-quantized", type="float", strategy="block", block_structure=[64, 64]
    ),
    "fp8-tensor": fp8((0, 0)),
    "fp8-channel": fp8((1, 0), "fbgemm_fp8"),
    "fp8-block": fp8((128, 128)),
    "fp8-partial-blocks": fp8((96, 48)),
}


def write_quantised(reference, folder, method, skip=()):
    return write_packed(reference, folder, METHODS[method], skip)
