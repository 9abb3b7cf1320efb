"""The kernel calls of a function, noted once and then made again on any number of tokens.

Every kernel streams weights through the caches, so the Python between two of them always runs
cold, while memory and the other threads idle. A tape leaves next to none of it.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import torch
import tvm_ffi
from torch import Tensor, UntypedStorage

T = TypeVar("T")

_Call = tuple[Callable[..., object], list[int]]  # the arguments are places in a list of values
_Identity = tuple[int, torch.Size]


class UnknownTensor(Exception):
    pass


class Tape:
    """The function's first input, and all that it allocates, must have a row for each token.

    It may pass tensors only to noted calls, and must take no views of them. Any other tensor that
    it passes must lie in one of the `constants`, since a replay would pass the very same again.
    """

    def __init__(self, inputs: Sequence[Tensor], constants: Container[UntypedStorage]) -> None:
        self._constants = constants
        self._calls: list[_Call] = []
        # What the calls take. Each input and buffer has two places, which `replay` fills: one
        # for its tensor, and the next for the handle that a kernel is quicker to read.
        self._values: list[Any] = []
        self._places: dict[_Identity, int] = {}  # of inputs and buffers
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
        self._result = self._places[_identity(result)]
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
        place = self._places[_identity(tensor)] = len(self._values)
        self._values += None, None
        return place

    def _place(self, argument: Any, kernel: bool) -> int:
        if isinstance(argument, Tensor):
            if (place := self._places.get(_identity(argument))) is not None:
                return place + kernel
            if argument.untyped_storage() not in self._constants:
                raise UnknownTensor(
                    f"a taped function passed a tensor of shape {list(argument.shape)} that is "
                    "no input, no op's result and no constant: compute it with an op, or make it "
                    "with Ops.constant"
                )
            argument = tvm_ffi.from_dlpack(argument) if kernel else argument
        self._values.append(argument)
        return len(self._values) - 1


def _identity(tensor: Tensor) -> _Identity:
    """With the shape, so that a view does not pass for the tensor in which it starts."""
    return tensor.data_ptr(), tensor.shape
