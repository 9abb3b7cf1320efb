"""Writes checkpoints as AWQ, GPTQ and FP8, with only the product's own dependencies.

A method is its `quantization_config`, and a function from a matrix to its planes and the values
that they stand for. Those values replace the original's, which is then the reference.
"""

import json
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file


def _by_group(weight, bits, group_of):
    """Codes, zero points and scales, and the weight that they stand for."""
    members = [weight[:, group_of == group] for group in range(group_of.max() + 1)]
    low = torch.stack([each.amin(1) for each in members], 1)
    high = torch.stack([each.amax(1) for each in members], 1)
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(0, 2**bits - 1).long()
    zeros[0, 0] = 0  # which GPTQ's first version stores as all ones
    codes = (weight / scales[:, group_of] + zeros[:, group_of]).round().clamp(0, 2**bits - 1).long()
    return codes, zeros, scales, (codes - zeros[:, group_of]) * scales[:, group_of].float()


def _words(values, bits, order=None):
    """Packs along the last axis, from the low bits up. `order` has what each place holds."""
    by_word = values.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (by_word << torch.arange(0, 32, bits)).sum(-1).int()


def _awq(weight, group):
    codes, zeros, scales, exact = _by_group(weight, 4, torch.arange(weight.shape[1]) // group)
    words = partial(_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": words(codes.T), "qzeros": words(zeros.T), "scales": scales.T}, exact


def _gptq(weight, bits, group, scattered, less):
    inputs = weight.shape[1]
    places = torch.randperm(inputs) if scattered else torch.arange(inputs)
    group_of = places // (inputs if group == -1 else group)
    codes, zeros, scales, exact = _by_group(weight, bits, group_of)
    return {
        "qweight": _words(codes, bits).T,
        "qzeros": _words((zeros.T - less) % 2**bits, bits),
        "scales": scales.T,
        "g_idx": group_of.int(),
    }, exact


def _tiles(weight, height, width):
    """The tile of each row and of each input."""
    rows, inputs = weight.shape
    return torch.arange(rows)[:, None] // (height or rows), torch.arange(inputs) // (
        width or inputs
    )


def largest(values, height, width):
    tile = height or len(values), width or values.shape[1]
    return torch.max_pool2d(values[None], tile, ceil_mode=True)[0]


def _fp8(weight, tile, name):
    scales = largest(weight.abs(), *tile) / 448
    spread = scales[_tiles(weight, *tile)]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    stored = {"weight": codes, name: scales.squeeze() if tile == (0, 0) else scales}
    return stored | {"input_scale": torch.ones(())}, codes.float() * spread


def awq(group):
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return config | {"zero_point": True}, partial(_awq, group=group)


def gptq(bits, group, *, scattered=False, version="gptq"):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": scattered}
    write = partial(_gptq, bits=bits, group=group, scattered=scattered, less=int(version == "gptq"))
    return config | {"checkpoint_format": version}, write


def fp8(tile, method="fp8"):
    blocks = {"weight_block_size": tile} if all(tile) else {}
    name = "weight_scale_inv" if blocks else "weight_scale"
    return {"quant_method": method, **blocks}, partial(_fp8, tile=tile, name=name)


def write_packed(reference, folder, method, skip=()):
    """Copy a checkpoint with its layers' matrices quantised, but for those that `skip` names."""
    config, write = method
    shutil.copytree(reference, folder)
    plain = {name: t.clone() for name, t in load_file(reference / "model.safetensors").items()}
    stored = {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, weight in plain.items():
            if "layers." in name and weight.ndim == 2 and not any(part in name for part in skip):
                planes, plain[name] = write(weight)
                stored |= {
                    name.removesuffix("weight") + k: v.contiguous() for k, v in planes.items()
                }
            else:
                stored[name] = weight
    save_file(stored, folder / "model.safetensors")
    save_file({name: t.contiguous() for name, t in plain.items()}, reference / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return folder
