"""A make-believe GPU behind the real `CudaOps`, `Gpu` and `Recorder`.

It takes the place of `torch` in their modules, and of the compiled library. Its memory is
the host's, its kernels are the emulator's, and its graphs replay without running their Python.
"""

import threading
from collections import deque
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from types import SimpleNamespace

import torch
import tvm_ffi
from torch.utils._python_dispatch import TorchDispatchMode

import ftops.cuda
import ftops.cuda_device
import ftops.cuda_experts
import ftops.cuda_matrix
import ftops.cuda_products
import ftops.cuda_quantised
import ftops.cuda_timing
import ftworker.device


class Card:
    def __init__(self, library=None, device="cpu"):
        self._device = torch.device(device)
        self.library, self._module = library, library and tvm_ffi.load_module(library)
        self.properties = SimpleNamespace(
            name="Emulated", uuid="GPU-0", major=9, minor=0, multi_processor_count=132
        )
        self.free_bytes = 1 << 40  # as the driver reports it
        self.largest_allocation = 1 << 40  # as it turns out
        self._threads = threading.local()
        self.synchronisations = self.replays = self.timings = 0
        self.launches = deque(maxlen=100)  # the latest kernels to run, with their arguments
        self.milliseconds = lambda kernel, arguments: 1.0  # what a launch adds to the clock
        self.clock = 0.0

    @property
    def capture(self):
        """The graph that this thread is capturing, if any."""
        return getattr(self._threads, "capture", None)

    @capture.setter
    def capture(self, graph):
        self._threads.capture = graph

    def install(self, monkeypatch):
        calls = {"wait_stream": lambda other: None, "synchronize": self._synchronize}
        stream, *others = (SimpleNamespace(number=number, **calls) for number in range(33))
        pool = cycle(others)
        cuda = SimpleNamespace(
            is_available=lambda: True,
            device_count=lambda: 1,
            get_device_properties=lambda index: self.properties,
            set_device=lambda index: None,
            mem_get_info=lambda index: (self.free_bytes, 1 << 40),
            empty_cache=lambda: None,
            Stream=lambda index, priority=0: next(pool),
            current_stream=lambda index: stream,
            stream=nullcontext,
            Event=partial(_Event, self),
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
            mm=lambda a, b, out, out_dtype=None: out.copy_(a.to(out.dtype) @ b.to(out.dtype)),
        )
        for module in (
            ftops.cuda,
            ftops.cuda_device,
            ftops.cuda_experts,
            ftops.cuda_matrix,
            ftops.cuda_products,
            ftops.cuda_quantised,
            ftops.cuda_timing,
            ftworker.device,
        ):
            monkeypatch.setattr(module, "torch", replaced)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
        monkeypatch.setattr(ftops.cuda_timing, "_SWEEP_BYTES", 4096)
        if self._module:
            kernels = _Kernels(self, self._module)
            found = SimpleNamespace(load=lambda name: kernels, find=lambda name: self.library)
            monkeypatch.setattr(ftops.cuda, "library", found)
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


class _Event:
    def __init__(self, card, enable_timing):
        self._card = card

    def record(self):
        self._at = self._card.clock

    def query(self):
        return True  # this card has no queue

    def synchronize(self):
        assert self._card.capture is None, "a capture cannot wait for the GPU"
        self._card.timings += 1

    def elapsed_time(self, end):
        return end._at - self._at


class _Kernels:
    def __init__(self, card, module):
        self._card, self._module = card, module
        self._one_grid_at_a_time = threading.Lock()

    def __getattr__(self, name):
        def run(*arguments):
            with self._one_grid_at_a_time:
                self._card.clock += self._card.milliseconds(name, arguments)
                self._card.launches.append((name, arguments))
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
