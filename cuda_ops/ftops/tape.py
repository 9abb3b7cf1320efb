"""A list of kernel calls that can be made again, on whatever their tensors hold by then."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import tvm_ffi
from torch import Tensor

T = TypeVar("T")


class Tape:
    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []
        self._spare: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        self._handles: dict[tuple[int, torch.Size], tvm_ffi.Tensor] = {}

    def empty(self, *shape: int) -> Tensor:
        """Memory that is lent again once its tensor is dropped, so a replay's stays in the cache.

        Only the tensor itself holds it: a view of it does not.
        """
        spare = self._spare[shape]
        memory = spare.pop() if spare else torch.empty(shape)
        lent = memory.detach()
        weakref.finalize(lent, spare.append, memory)
        return lent

    def of(self, function: Callable[..., T]) -> Callable[..., T]:
        """The function, noting each call."""
        return self._noting(function, Tensor.detach)

    def of_kernel(self, kernel: Callable[..., T]) -> Callable[..., T]:
        return self._noting(kernel, self._handle)

    def _noting(
        self, function: Callable[..., T], keep: Callable[[Tensor], Any]
    ) -> Callable[..., T]:
        def noted(*arguments: Any) -> T:
            kept = (keep(each) if isinstance(each, Tensor) else each for each in arguments)
            self.calls.append(partial(function, *kept))
            return function(*arguments)

        return noted

    def _handle(self, tensor: Tensor) -> tvm_ffi.Tensor:
        key = tensor.data_ptr(), tensor.shape
        if key not in self._handles:
            self._handles[key] = tvm_ffi.from_dlpack(tensor.detach())
        return self._handles[key]
