"""What a GGUF file says of its model: the keys of its architecture, and its tensors' shapes."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from ftcluster.errors import UserError
from ftcluster.spec import Norm
from ftcoord.checkpoints.gguf.architectures import ARCHITECTURES, UNSUPPORTED
from ftcoord.checkpoints.gguf.header import TensorInfo
from ftcoord.checkpoints.settings import Settings

ReadVector = Callable[[str], NDArray[np.float32]]


class Description:
    def __init__(self, keys: Settings, tensors: Mapping[str, TensorInfo], read: ReadVector) -> None:
        if keys.get("general.type", str, "model") != "model":
            raise keys.refusal(
                "general.type", "name a whole model, with any adapter merged into it"
            )
        if rotated := [key for key in keys.values if key.startswith("prism.hadamard.")]:
            raise keys.refusal(rotated[0], "files with rotated weights are not supported")
        self.row = row = keys.choice("general.architecture", ARCHITECTURES)
        self.keys = keys = keys.within(keys.get("general.architecture", str)).over(row.defaults)
        self.tensors, self.read = tensors, read
        for key, idle in {**UNSUPPORTED, **row.unsupported}.items():
            if keys.values.get(key, idle) != idle:
                raise keys.refusal(key, "that is not supported")

        self.blocks = keys.size("block_count")
        if self.blocks > len(tensors):
            raise keys.refusal("block_count", "the file has fewer tensors than that")
        # The blocks after the layers predict further tokens.
        self.layers = self.blocks - keys.get("nextn_predict_layers", int, 0)
        if not 0 < self.layers <= self.blocks:
            raise keys.refusal("nextn_predict_layers", "that does not fit block_count")
        self.hidden = keys.size("embedding_length")
        eps = keys.number(f"attention.layer_norm_{'rms_' if row.norm == 'rms' else ''}epsilon")
        self.norm = Norm(kind=row.norm, eps=eps)

    def has(self, module: str, ending: str = "weight") -> bool:
        return f"{module}.{ending}" in self.tensors

    def norm_if(self, module: str) -> Norm | None:
        return self.norm if self.has(module) else None

    def shape(self, module: str) -> tuple[int, ...]:
        if not self.has(module):
            raise UserError(f"{self.keys.origin} lacks the tensor {module}.weight; fetch it again")
        return self.tensors[f"{module}.weight"].shape

    def check_shape(self, module: str, shape: tuple[int, ...], key: str) -> None:
        """The file's size bounds a tensor's. So this bounds what is made from the sizes."""
        if self.shape(module) != shape:
            raise self.keys.refusal(key, f"that does not fit {module}.weight")

    def of_layer(self, key: str, layer: int) -> Settings:
        """The keys, with one that may be a list over the layers as that layer's value."""
        if not isinstance(values := self.keys.values.get(key), list):
            return self.keys
        if len(values) < self.layers:
            raise self.keys.refusal(key, "it needs a value for each layer")
        return self.keys.updated({key: values[layer]})
