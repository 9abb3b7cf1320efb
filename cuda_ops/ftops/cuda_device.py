"""What a worker needs of a GPU besides kernels: memory, transfers and graph capture."""

import gc
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcluster.errors import UserError

_OLDEST = (8, 0)


def require_gpu(index: int) -> None:
    if torch.version.cuda is None:
        raise UserError(
            f"torch {torch.__version__} was built without CUDA: install a CUDA build of torch "
            "(see docs/gpu.md), or use --cpu"
        )
    count = torch.cuda.device_count()
    if not 0 <= index < count:
        raise UserError(
            f"there is no GPU {index}: this process sees {count}, numbered from 0. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --cpu"
        )
    try:
        card = torch.cuda.get_device_properties(index)
    except RuntimeError as error:
        raise unusable(index, error) from error
    if (card.major, card.minor) < _OLDEST:
        raise UserError(
            f"GPU {index} ({card.name}) has compute capability {card.major}.{card.minor}, and the "
            "kernels need 8.0 or later: use an Ampere or newer card, or --cpu"
        )


def unusable(index: int, error: Exception) -> UserError:
    cure = (
        "Stop whatever else holds its memory (nvidia-smi lists it)"
        if is_out_of_memory(error)
        else "Check that the driver supports the CUDA versions of both torch and nvcc, and that "
        "ftcluster was built for this card (see docs/gpu.md)"
    )
    return UserError(f"GPU {index} cannot be used: {str(error).splitlines()[0]}. {cure}")


def is_out_of_memory(error: Exception) -> bool:
    """Only torch's allocator has a type for this. The runtime and cuBLAS just say so."""
    return "out of memory" in str(error) or "ALLOC_FAILED" in str(error)


class Gpu:
    """Kernels run on the current stream. Nothing here waits for them, except `download`.

    Any other thread that uses this must first call `torch.cuda.set_device`: each starts out on
    GPU 0, where torch would open a context of hundreds of MB.
    """

    def __init__(self, index: int) -> None:
        self.index, self.device = index, torch.device("cuda", index)
        torch.cuda.set_device(index)
        # torch deals streams out of one pool for each priority, so this is never a Recorder's.
        self._uploads = torch.cuda.Stream(index, priority=-1)
        self.recorders: WeakSet[Recorder] = WeakSet()

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.index)[0]

    def release_memory(self) -> None:
        """Give back to the driver what torch holds for tensors and graphs that are gone."""
        gc.collect()
        torch.cuda.empty_cache()

    def pin(self, array: NDArray[Any]) -> Tensor:
        """A copy that the GPU can fetch by itself.

        torch recycles these buffers, and holds each one back until the copies from it are done.
        """
        pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
        pinned.numpy()[...] = array
        return pinned

    def pinned_bytes(self, size: int) -> NDArray[np.uint8]:
        """Room for what the GPU is to fetch by itself. Any thread may call this."""
        torch.cuda.set_device(self.index)
        return torch.empty((size,), dtype=torch.uint8, pin_memory=True).numpy()

    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """Copy while the kernels already queued are running. Only later ones wait for it."""
        compute = torch.cuda.current_stream(self.index)
        with torch.cuda.stream(self._uploads):
            tensors = [self.pin(array).to(self.device, non_blocking=True) for array in arrays]
        compute.wait_stream(self._uploads)
        for tensor in tensors:
            tensor.record_stream(compute)  # or the next upload could take its memory too early
        return tensors

    def download(self, *tensors: Tensor) -> list[Tensor]:
        """Wait for the kernels, once. The results are pinned, and are the caller's to keep."""
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        torch.cuda.current_stream(self.index).synchronize()
        return copies


class Recorder:
    """Captures CUDA graphs that share one pool of memory, and so must not run at the same time.

    With any graph, torch frees the cuBLAS workspace of the stream on which it was captured. So a
    recorder's graphs must be dropped together, and must keep it alive, to keep its stream theirs.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._index = gpu.index
        self._pool = torch.cuda.graph_pool_handle()
        # torch deals out the same few streams in turn, and a draft model's graphs outlive plans.
        taken = [other._stream for other in gpu.recorders]
        streams = (torch.cuda.Stream(gpu.index) for _ in range(len(taken) + 1))
        self._stream: torch.cuda.Stream = next(each for each in streams if each not in taken)
        gpu.recorders.add(self)

    def record(self, run: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Call `run` once for real, and capture what a second call launches."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._index))
        try:
            with torch.cuda.stream(self._stream):
                run()  # loading a kernel or setting up cuBLAS is illegal in a capture
                # By default a capture would fail on what other threads do, such as freeing buffers.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
        finally:
            self._stream.synchronize()
        return graph
