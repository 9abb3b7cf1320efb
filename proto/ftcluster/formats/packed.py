"""Integers that are packed into 32-bit words: AWQ, GPTQ and compressed-tensors.

    w = (code - zero point) * scale

A group of inputs shares a zero point and a scale. Under activation order, a group's inputs are
scattered along the row, and the plane `groups` has the group of each.
"""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ftcluster.errors import UserError
from ftcluster.formats.base import Arrays, BaseFormat, Plane, Shape
from ftcluster.formats.quantised import SHORTEST_GROUP, Quantised, Scheme, block_for, split_bits
from ftcluster.records import Dtype

Indices = NDArray[np.int32]

# Which nibble of a word holds each of its eight outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class PackedIntegers(BaseFormat):
    kind: Literal["packed"] = "packed"
    layout: Literal["awq", "gptq", "gptq_v2", "compressed-tensors"]
    bits: Literal[4, 8]
    group: int  # or 0 for a whole row
    zero_points: bool = True  # without, they are the middle code
    reordered: bool = False
    scale_dtype: Dtype = "float16"

    @property
    def name(self) -> str:
        maker = {"awq": "AWQ", "gptq": "GPTQ", "gptq_v2": "GPTQ"}.get(self.layout, self.layout)
        return f"{maker} int{self.bits}"

    def planes(self, shape: Shape) -> dict[str, Plane]:
        per_word = 32 // self.bits
        scales, zeros = Plane.of(shape, (1, self.group)), Plane.of(shape, (per_word, self.group))
        planes = {
            "weight": Plane.of(shape, (per_word, 1) if self.layout == "awq" else (1, per_word))
        }
        if self.reordered:  # any share of the inputs may hold some of every group
            scales, zeros = scales._replace(steps=(1, 0)), zeros._replace(steps=(per_word, 0))
            planes["groups"] = Plane.of(shape, (0, 1))
        planes["scales"] = scales
        if self.zero_points:
            planes["zeros"] = zeros
        return planes

    def held_bytes(self, shape: Shape, share: Shape) -> int:
        rows, inputs = share
        if self.reordered and inputs < shape[1]:  # see _sort_by_group
            padding = math.ceil(shape[1] / (self.group or shape[1])) * SHORTEST_GROUP // 2
            return self._scheme(SHORTEST_GROUP).held_bytes(rows, inputs + padding)
        return self._scheme(block_for(self.group)).held_bytes(rows, inputs)

    def decode(self, planes: Arrays, share: Shape) -> Quantised:
        rows, inputs = share
        if self.layout == "awq":
            codes = self._along_outputs(planes["weight"])[:rows]
        else:
            codes = self._along_inputs(planes["weight"])[:, :inputs]

        order = None
        if self.reordered:
            block, order, groups = _sort_by_group(
                planes["groups"][0], planes["scales"].shape[1], self.group
            )
            codes = codes.take(order, axis=1)
        else:
            block = block_for(self.group)
            groups = np.arange(0, inputs, block, dtype=np.int32) // (self.group or inputs)

        zero_points = None
        if self.zero_points:
            zero_points = self._along_outputs(planes["zeros"])[:rows].take(groups, axis=1)
            if self.layout == "gptq":  # which stores them less one
                zero_points = (zero_points + 1) & (2**self.bits - 1)
        scales = planes["scales"].take(groups, axis=1)
        codes = np.ascontiguousarray(codes)
        return Quantised(
            self._scheme(block), inputs, codes, scales, offsets=zero_points, order=order
        )

    def _scheme(self, block: int) -> Scheme:
        return Scheme(
            bits=self.bits,
            zero=0 if self.zero_points else 2 ** (self.bits - 1),
            group=block,
            block=block,
            scale_dtype=self.scale_dtype,
            offsets=self.zero_points,
        )

    def _along_inputs(self, words: NDArray[np.int32]) -> NDArray[np.uint8]:
        return split_bits(words.view(np.uint8), self.bits, run=1)

    def _along_outputs(self, words: NDArray[np.int32]) -> NDArray[np.uint8]:
        places = _AWQ_NIBBLES if self.layout == "awq" else range(32 // self.bits)
        values = np.empty((len(words), len(places), words.shape[1]), np.uint8)
        for output, place in enumerate(places):
            values[:, output] = words >> (place * self.bits) & (2**self.bits - 1)
        return values.reshape(-1, words.shape[1])


def _sort_by_group(group_of: Indices, groups: int, size: int) -> tuple[int, Indices, Indices]:
    """Columns in which each group is whole blocks: the block, their inputs, and each block's group.

    A rank's share of the inputs has any number from each group, so those are padded.
    """
    if group_of.min() < 0 or group_of.max() >= groups:
        raise UserError("a g_idx tensor names a group that does not exist; fetch the model again")
    counts = np.bincount(group_of, minlength=groups)
    block = block_for(size) if (counts[:-1] == size).all() else SHORTEST_GROUP
    blocks = -(-counts // block)
    padding_before = np.cumsum([0, *(blocks * block - counts)[:-1]])
    inputs = np.argsort(group_of, kind="stable")
    order = np.full(blocks.sum() * block, -1, np.int32)
    order[np.arange(len(inputs)) + padding_before[group_of[inputs]]] = inputs
    return block, order, np.repeat(np.arange(groups, dtype=np.int32), blocks)
