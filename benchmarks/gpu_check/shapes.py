"""Full-size models with random weights."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ftcluster.formats import ROUNDED
from ftcluster.linux import usable_cores
from ftops.cpu import CpuOps
from ftops.matrix import dequantise

_LAYER_NUMBER = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class Shape:
    family: str
    dtype: torch.dtype
    sizes: dict[str, int]
    toy_sizes: dict[str, int]  # for the CPU


LLAMA_3_8B = Shape(
    "llama",
    torch.bfloat16,
    {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
    },
    {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
    },
)
GPT_6_7B = Shape(
    "gpt2",
    torch.float16,
    {"n_layer": 32, "n_embd": 4096, "n_head": 32, "vocab_size": 51200, "n_positions": 2048},
    {"n_layer": 2, "n_embd": 64, "n_head": 4, "vocab_size": 512},
)


class RandomModel:
    """All its layers have the same weights, which torch.save writes once, so the file is small.

    A worker and transformers both still hold a copy for each layer, and read each in every step.
    """

    def __init__(self, shape: Shape, device: torch.device) -> None:
        sizes = shape.toy_sizes if device.type == "cpu" else shape.sizes
        ids = {"bos_token_id": 1, "eos_token_id": 2}
        self.config = AutoConfig.for_model(shape.family, dtype=shape.dtype, **sizes, **ids)
        self._dtype, self._device = shape.dtype, device
        generator, made = torch.Generator(device).manual_seed(0), {}
        spread = 0.64 / self.config.hidden_size**0.5  # of a weight, so that of a logit is 0.64
        self._weights: dict[str, Tensor] = {}
        for name, weight in self._empty(torch.device("meta")).named_parameters():
            if (kind := _LAYER_NUMBER.sub(".", name)) not in made:
                is_norm = weight.ndim == 1 and name.endswith("weight")
                noise = torch.randn(weight.shape, generator=generator, device=device)
                made[kind] = noise.mul_(spread).add_(int(is_norm)).to(shape.dtype).cpu()
            self._weights[name] = made[kind]

    @property
    def layer_parameters(self) -> int:
        """Of all layers together."""
        return sum(w.numel() for name, w in self._weights.items() if _LAYER_NUMBER.search(name))

    def save(self, folder: Path) -> Path:
        self.config.save_pretrained(folder)
        torch.save(self._weights, folder / "pytorch_model.bin")
        return folder

    @torch.no_grad()
    def in_transformers(self, int4: bool = False) -> Any:
        """With `int4`, the layers' matrices are rounded as a worker rounds them."""

        @cache
        def rounded(matrix: Tensor) -> Tensor:
            codes = CpuOps(len(usable_cores())).round_to(ROUNDED["int4"], matrix)
            return dequantise(codes).to(self._dtype)

        model = self._empty(self._device).eval()
        for name, weight in model.named_parameters():
            is_rounded = int4 and weight.ndim == 2 and _LAYER_NUMBER.search(name)
            weight.copy_(rounded(self._weights[name]) if is_rounded else self._weights[name])
        return model

    def _empty(self, device: torch.device) -> Any:
        with device:
            return AutoModelForCausalLM.from_config(self.config, dtype=self._dtype)
