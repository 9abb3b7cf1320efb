"""The kernel calls of a function, noted once and then made again on any number of tokens.

Every kernel streams weights through the caches, so the Python between two of them always runs
cold, while memory and the other threads idle. A tape makes each run of them in one native call.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
import tvm_ffi
from torch import Tensor, UntypedStorage

T = TypeVar("T")

_Identity = tuple[int, torch.Size]
# Joins kernels, their arguments and the places of their variables into one native function.
Chain = Callable[..., Callable[[Any], None]]

_FEW_TOKENS = 8  # for a step this small, allocating its buffers anew would show in its time


class UnknownTensor(Exception):
    pass


class _Call(NamedTuple):
    function: Callable[..., object]
    arguments: list[Any]  # with None for each variable
    variables: list[tuple[int, int]]  # an argument's place, and the number of its variable
    is_kernel: bool

    def make(self, tensors: Sequence[Tensor]) -> None:
        arguments = self.arguments.copy()
        for place, variable in self.variables:
            arguments[place] = tensors[variable]
        self.function(*arguments)


class _Buffers(NamedTuple):
    tensors: list[Tensor]
    handles: list[tvm_ffi.Tensor]  # the same, as the kernels take them


class Tape:
    """The function's first input, and all that it allocates, must have a row for each token.

    It may pass tensors only to noted calls, and must take no views of them. Any other tensor that
    it passes must lie in one of the `constants`, since a replay would pass the very same again.
    """

    def __init__(
        self, inputs: Sequence[Tensor], constants: Container[UntypedStorage], chain: Chain
    ) -> None:
        self._constants, self._chain = constants, chain
        self._calls: list[_Call] = []
        # The variables are the inputs, and then the buffers.
        self._variables = {_identity(tensor): number for number, tensor in enumerate(inputs)}
        self._input_count = len(inputs)
        self._buffers: list[tuple[int, ...]] = []  # the shape of a row
        self._spare: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        self._kept: dict[int, _Buffers] = {}  # by the number of tokens

    def empty(self, *shape: int) -> Tensor:
        """A buffer is lent again once its tensor is dropped, so a few serve all the layers."""
        spare = self._spare[shape]
        if not spare:
            spare.append(torch.empty(shape))
            self._variables[_identity(spare[0])] = self._input_count + len(self._buffers)
            self._buffers.append(shape[1:])
        buffer = spare.pop()
        lent = buffer.detach()
        weakref.finalize(lent, spare.append, buffer)
        return lent

    def noting(self, function: Callable[..., T], *, kernel: bool = False) -> Callable[..., T]:
        """The function, noting each call. A replay ignores what it returns."""

        def noted(*arguments: Any) -> T:
            self._calls.append(self._note(function, arguments, kernel))
            return function(*arguments)

        return noted

    def finish(self, result: Tensor) -> None:
        self._result = self._variables[_identity(result)]
        self._spare.clear()
        self._steps: list[_Call | Callable[[Any], None]] = []
        for are_kernels, calls in groupby(self._calls, lambda call: call.is_kernel):
            if are_kernels:
                kernels, arguments, variables, _ = zip(*calls, strict=True)
                self._steps.append(self._chain(kernels, arguments, variables))
            else:
                self._steps += calls

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        """The result is the caller's to keep."""
        buffers, result = self._buffers_for(inputs[0].shape[0]), self._result
        tensors = [*inputs, *buffers.tensors]
        handles = [*map(tvm_ffi.from_dlpack, inputs), *buffers.handles]
        if result >= len(inputs):
            tensors[result] = torch.empty(tensors[result].shape)
            handles[result] = tvm_ffi.from_dlpack(tensors[result])
        variables = tvm_ffi.Array(handles)
        for step in self._steps:
            if isinstance(step, _Call):
                step.make(tensors)
            else:
                step(variables)
        return tensors[result]

    def _buffers_for(self, tokens: int) -> _Buffers:
        if buffers := self._kept.get(tokens):
            return buffers
        tensors = [torch.empty(tokens, *row) for row in self._buffers]
        buffers = _Buffers(tensors, [tvm_ffi.from_dlpack(tensor) for tensor in tensors])
        if tokens <= _FEW_TOKENS:
            self._kept[tokens] = buffers
        return buffers

    def _note(self, function: Callable[..., object], given: Sequence[Any], kernel: bool) -> _Call:
        call = _Call(function, list(given), [], kernel)
        for place, argument in enumerate(given):
            if not isinstance(argument, Tensor):
                continue
            if (variable := self._variables.get(_identity(argument))) is not None:
                call.arguments[place] = None
                call.variables.append((place, variable))
            elif argument.untyped_storage() not in self._constants:
                raise UnknownTensor(
                    f"a taped function passed a tensor of shape {list(argument.shape)} that is "
                    "no input, no op's result and no constant: compute it with an op, or make it "
                    "with Ops.constant"
                )
            elif kernel:
                call.arguments[place] = tvm_ffi.from_dlpack(argument)
        return call


def _identity(tensor: Tensor) -> _Identity:
    """With the shape, so that a view does not pass for the tensor in which it starts."""
    return tensor.data_ptr(), tensor.shape
