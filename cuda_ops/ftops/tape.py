"""The kernel calls of a function, noted once and then made again on any number of tokens.

Every kernel streams weights through the caches, so the Python between two of them always runs
cold, while memory and the other threads idle. A tape leaves next to none of it.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import tvm_ffi
from torch import Tensor

T = TypeVar("T")

_Call = tuple[Callable[..., object], list[int]]  # the arguments are places in a list of values


class Tape:
    """The function's first input, and all that it allocates, must have a row for each token.

    It may pass tensors only to noted calls, and must take no views of them.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._calls: list[_Call] = []
        # What the calls take. Each input and buffer has two places, which `replay` fills: one
        # for its tensor, and the next for the handle that a kernel is quicker to read.
        self._values: list[Any] = []
        self._places: dict[int, int] = {}  # of inputs and buffers, by address
        self._inputs = [self._add_variable(tensor) for tensor in inputs]
        self._buffers: dict[int, tuple[int, ...]] = {}  # the shape of a row, by place
        self._spare: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)

    def empty(self, *shape: int) -> Tensor:
        """A buffer is lent again once its tensor is dropped, so a few serve all the layers."""
        spare = self._spare[shape]
        if not spare:
            spare.append(torch.empty(shape))
            self._buffers[self._add_variable(spare[0])] = shape[1:]
        buffer = spare.pop()
        lent = buffer.detach()
        weakref.finalize(lent, spare.append, buffer)
        return lent

    def noting(self, function: Callable[..., T], *, kernel: bool = False) -> Callable[..., T]:
        """The function, noting each call. A replay ignores what it returns."""

        def noted(*arguments: Any) -> T:
            self._calls.append((function, [self._place(each, kernel) for each in arguments]))
            return function(*arguments)

        return noted

    def finish(self, result: Tensor) -> None:
        self._result = self._places[result.data_ptr()]
        self._spare.clear()

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        values, tokens = self._values.copy(), len(inputs[0])
        buffers = [(place, torch.empty(tokens, *row)) for place, row in self._buffers.items()]
        for place, tensor in (*zip(self._inputs, inputs, strict=True), *buffers):
            values[place : place + 2] = tensor, tvm_ffi.from_dlpack(tensor)
        value = values.__getitem__
        for function, places in self._calls:
            function(*map(value, places))
        result: Tensor = values[self._result]
        return result

    def _add_variable(self, tensor: Tensor) -> int:
        place = self._places[tensor.data_ptr()] = len(self._values)
        self._values += None, None
        return place

    def _place(self, argument: Any, kernel: bool) -> int:
        if isinstance(argument, Tensor):
            if (place := self._places.get(argument.data_ptr())) is not None:
                return place + kernel
            argument = tvm_ffi.from_dlpack(argument) if kernel else argument
        self._values.append(argument)
        return len(self._values) - 1
