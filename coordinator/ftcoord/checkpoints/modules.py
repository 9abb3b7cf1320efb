"""Finds the stored tensors of one weight, and the format that they make up."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ftcluster.errors import UserError
from ftcluster.formats import Floats, Format, PackedIntegers, Shape
from ftcluster.manifest import Stored
from ftcluster.records import DTYPE_BYTES
from ftcoord.checkpoints.contents import Contents
from ftcoord.checkpoints.quantisers import QuantisedFormat, Quantiser, Storage, storage_of


class Found(NamedTuple):
    format: Format | None  # None for floats, which cluster.yaml decides how to hold
    planes: dict[str, Stored]  # with their axes as [outputs, inputs]


class Finder:
    """`names` maps the names that it is asked for to those in the checkpoint."""

    def __init__(
        self, contents: Contents, names: Mapping[str, str], model: str, quantiser: Quantiser | None
    ) -> None:
        self._contents, self._names, self._model = contents, names, model
        self._formats = quantiser.formats if quantiser else []
        self.unused = dict(names)

    def find(self, name: str, shape: Shape, *, transposed: bool) -> Found:
        """`transposed` is how a plain matrix is stored. Each quantised format has its own way."""
        module = name.removesuffix("weight")
        fitting = [each for each in self._formats if self._has_codes(module, storage_of(each))]
        refusals = []
        for candidate in fitting:
            try:
                return self._quantised(module, shape, candidate)
            except UserError as refusal:
                refusals.append(refusal)
        if refusals:
            raise refusals[0]

        format = self._contents.formats.get(self._names.get(name, ""))
        if format is None or isinstance(format, Floats):
            return Found(format, {"weight": self._plane(name, shape, transposed, floats=True)})
        if len(shape) != 2:
            raise UserError(f"{self._model} stores {name} as {format.name}; it must be floats")
        stored_shape = format.planes(shape)["weight"].shape
        if shape[1] % format.planes(shape)["weight"].steps[1]:
            stored_shape = shape  # which no row of whole blocks has
        return Found(format, {"weight": self._plane(name, stored_shape, False, floats=False)})

    def _has_codes(self, module: str, storage: Storage) -> bool:
        name = self._names.get(module + storage.names["weight"][0], "")
        return self._contents.kinds.get(name) == storage.codes

    def _quantised(self, module: str, shape: Shape, format: QuantisedFormat) -> Found:
        storage = storage_of(format)

        def name_of(kind: str) -> str:
            choices = [module + ending for ending in storage.names[kind]]
            return next((name for name in choices if name in self._names), choices[-1])

        if isinstance(format, PackedIntegers):
            format = format.replace(reordered=self._is_scattered(name_of("groups"), shape, format))
            if not format.zero_points and name_of("zeros") in self._names:
                raise UserError(f"{self._model} has {name_of('zeros')}, which its config denies")
        planes = {
            kind: self._plane(
                name_of(kind), plane.shape, storage.transposed, floats=kind == "scales"
            )
            for kind, plane in format.planes(shape).items()
        }
        for kind in {"weight", "zeros", "groups"} & planes.keys():
            if planes[kind].dtype != planes["weight"].dtype:
                raise UserError(f"{self._model} must store {name_of(kind)} as {storage.codes}")
        return Found(format.replace(scale_dtype=planes["scales"].dtype), planes)

    def _is_scattered(self, name: str, shape: Shape, format: PackedIntegers) -> bool:
        """By the tensor itself, which many checkpoints have although their groups are in order."""
        if name not in self._names:
            return format.reordered
        inputs, group = shape[1], format.group or shape[1]
        stored = self._plane(name, (1, inputs), False, floats=False)
        groups = stored.read(self._contents.files)[0]
        if groups.max() * group >= inputs:
            raise UserError(f"{self._model} has groups in {name} that do not fit its group_size")
        return not np.array_equal(groups, np.arange(inputs) // group)

    def _plane(self, wanted: str, shape: Shape, transposed: bool, *, floats: bool) -> Stored:
        if (name := self._names.get(wanted)) is None:
            raise UserError(
                f"{self._model} lacks the tensor {wanted}, which its config calls for; "
                "check that the weights are complete and belong to this config"
            )
        stored = self._contents.tensors.get(name)
        if stored is None or floats != (stored.dtype in DTYPE_BYTES):
            raise UserError(
                f"{self._model} stores {name} as {self._contents.kinds.get(name)}; use floats, or "
                "check that config.json has the `quantization_config` that belongs to the weights"
            )
        self.unused.pop(wanted, None)
        if (
            len(stored.shape) == 1
            and len(shape) == 2
            and stored.shape[0] == max(shape)
            and 1 in shape
        ):
            return stored.as_row() if shape[0] == 1 else stored.as_row().transpose()
        expected = shape[::-1] if transposed else shape
        if stored.shape != expected:
            raise UserError(
                f"{self._model} stores {name} with the shape {list(stored.shape)}, but its config "
                f"calls for {list(expected)}; check that the weights belong to this config"
            )
        return stored.transpose() if transposed else stored
