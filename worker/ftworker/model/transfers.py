"""How a step's inputs reach the device, and how its results come back."""

from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from ftops.cuda import CudaOps
from ftops.ops import Ops


class Transfers(Protocol):
    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """Copies of the arrays, on the device."""

    def download(self, *tensors: Tensor) -> list[Tensor]:
        """The tensors on the host. This waits for the device, so a step calls it once."""


class OnHost:
    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        return [torch.from_numpy(array.copy()) for array in arrays]

    def download(self, *tensors: Tensor) -> list[Tensor]:
        return list(tensors)


def transfers_for(ops: Ops) -> Transfers:
    return ops.gpu if isinstance(ops, CudaOps) else OnHost()
