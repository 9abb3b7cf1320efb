"""A make-believe GPU behind the real `CudaOps`, `Gpu` and `Recorder`.

It takes the place of `torch` in their modules, and of the compiled library. Its memory is
the host's, its kernels are the emulator's, and its graphs replay without running their Python.
"""

import threading
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import tvm_ffi
from torch.utils._python_dispatch import TorchDispatchMode

import ftops.cuda
import ftops.cuda_device
import ftops.cuda_experts
import ftops.cuda_matrix
import ftops.cuda_quantised
import ftworker.device


class Card:
    def __init__(self, library=None, device="cpu"):
        self._device = torch.device(device)
        self._module = library and tvm_ffi.load_module(library)
        self.properties = SimpleNamespace(
            name="Emulated", uuid="GPU-0", major=9, minor=0, multi_processor_count=132
        )
        self.free_bytes = 1 << 40  # as the driver reports it
        self.largest_allocation = 1 << 40  # as it turns out
        self._threads = threading.local()
        self.synchronisations = self.replays = 0

    @property
    def capture(self):
        """The graph that this thread is capturing, if any."""
        return getattr(self._threads, "capture", None)

    @capture.setter
    def capture(self, graph):
        self._threads.capture = graph

    def install(self, monkeypatch):
        stream = SimpleNamespace(wait_stream=lambda other: None, synchronize=self._synchronize)
        cuda = SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: 1,
            get_device_properties=lambda index: self.properties,
            set_device=lambda index: None,
            mem_get_info=lambda index: (self.free_bytes, 1 << 40),
            empty_cache=lambda: None,
            Stream=lambda index, priority=0: stream,
            current_stream=lambda index: stream,
            stream=nullcontext,
            graph_pool_handle=object,
            CUDAGraph=partial(_Graph, self),
            is_current_stream_capturing=lambda: self.capture is not None,
        )
        replaced = _Torch(
            cuda=cuda,
            version=SimpleNamespace(cuda="13.0"),
            device=lambda kind, index: self._device,
            empty=self._empty,
            zeros=lambda *shape, **options: self._allocated(torch.zeros(*shape, **options)),
            mm=lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype),
        )
        for module in (
            ftops.cuda,
            ftops.cuda_device,
            ftops.cuda_experts,
            ftops.cuda_matrix,
            ftops.cuda_quantised,
            ftworker.device,
        ):
            monkeypatch.setattr(module, "torch", replaced)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        if self._module:
            kernels = _Kernels(self, self._module)
            monkeypatch.setattr(ftops.cuda, "library", SimpleNamespace(load=lambda name: kernels))
        return self

    def _empty(self, shape, *, dtype, device=None, pin_memory=False):
        """Full of NaN or a wild index, so that reading what was never written shows."""
        junk = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max
        return self._allocated(torch.full(shape, junk, dtype=dtype, device=device))

    def _allocated(self, tensor):
        if tensor.nbytes > self.largest_allocation:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return tensor

    def _synchronize(self):
        assert self.capture is None, "a capture cannot wait for the GPU"
        self.synchronisations += 1


class _Torch(SimpleNamespace):
    def __getattr__(self, name):
        return getattr(torch, name)


class _Kernels:
    def __init__(self, card, module):
        self._card, self._module = card, module
        self._one_grid_at_a_time = threading.Lock()

    def __getattr__(self, name):
        def run(*arguments):
            with self._one_grid_at_a_time:
                self._module[name](*arguments)

        def launch(*arguments):
            if self._card.capture:
                self._card.capture.calls.append(partial(run, *arguments))
            else:
                run(*arguments)

        return launch


class _Graph(TorchDispatchMode):
    """Records kernels and torch's own ops, with the very tensors and scalars that they got."""

    def __init__(self, card):
        super().__init__()
        self._card, self.calls = card, []

    def capture_begin(self, pool, capture_error_mode):
        assert self._card.capture is None
        self._card.capture = self.__enter__()

    def capture_end(self):
        self._card.capture = None
        self.__exit__(None, None, None)

    def replay(self):
        self._card.replays += 1
        for call in self.calls:
            call()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = partial(op, *args, **(kwargs or {}))
        result = call()
        if not op.is_view:
            assert isinstance(result, torch.Tensor), f"{op} reads a value on the host in a capture"
            self.calls.append(lambda: result.copy_(call()))
        return result
