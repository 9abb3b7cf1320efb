"""The residual stream, which is float32 on a device, as it leaves one stage and enters the next."""

import torch
from torch import Tensor

from ftcluster.steps import Activations
from ftworker.model.transfers import Transfers


def export_stream(x: Tensor, dtype: torch.dtype, transfers: Transfers) -> Activations:
    """The stream on the host, rounded to `dtype`. One that would overflow float16 stays whole.

    Many models keep a few values far past 65,504, which no layer meets until they are normalised.
    """
    rounded = x.to(dtype)
    if dtype is torch.float16:
        rounded, overflowed = transfers.download(rounded, rounded.isinf().any())
        return export_stream(x, torch.float32, transfers) if overflowed else rounded.numpy()
    (rounded,) = transfers.download(rounded)
    return (rounded.view(torch.int16) if dtype is torch.bfloat16 else rounded).numpy()


def import_stream(activations: Activations, device: torch.device) -> Tensor:
    """This makes no copy on the host, so keep `activations` until the step has been downloaded."""
    x = torch.from_numpy(activations)
    if x.dtype is torch.int16:
        x = x.view(torch.bfloat16)
    return x.to(device, non_blocking=True).float()
