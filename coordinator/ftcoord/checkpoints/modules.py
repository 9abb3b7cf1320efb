"""Finds the stored tensors of one weight, and the format that they make up."""

from typing import NamedTuple

import numpy as np

from ftcluster.errors import UserError
from ftcluster.formats import Floats, Format, Mxfp4, PackedIntegers, Shape
from ftcluster.manifest import Stored
from ftcluster.records import DTYPE_BYTES
from ftcoord.checkpoints.contents import Contents
from ftcoord.checkpoints.names import Names
from ftcoord.checkpoints.quantisers import QuantisedFormat, Quantiser, Storage, storage_of


class Found(NamedTuple):
    format: Format | None  # None for floats, which cluster.yaml decides how to hold
    planes: dict[str, Stored]  # with their axes as [outputs, inputs]


class Finder:
    def __init__(
        self, contents: Contents, names: Names, model: str, quantiser: Quantiser | None
    ) -> None:
        self._contents, self._names, self._model = contents, names, model
        self._formats = quantiser.formats if quantiser else []
        self.used: set[str] = set()  # by their names in the checkpoint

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

        format = self._contents.formats.get(self._stored_name(name))
        if format is None or isinstance(format, Floats):
            return Found(format, {"weight": self._plane(name, shape, transposed, floats=True)})
        if len(shape) != 2:
            raise UserError(f"{self._model} stores {name} as {format.name}; it must be floats")
        stored_shape = format.planes(shape)["weight"].shape
        if shape[1] % format.planes(shape)["weight"].steps[1]:
            stored_shape = shape  # which no row of whole blocks has
        return Found(format, {"weight": self._plane(name, stored_shape, False, floats=False)})

    def _stored_name(self, wanted: str) -> str:
        place = self._names.place(wanted)
        return place.name if place else ""

    def _has_codes(self, module: str, storage: Storage) -> bool:
        name = self._stored_name(module + storage.names["weight"][0])
        return self._contents.kinds.get(name) == storage.codes

    def _quantised(self, module: str, shape: Shape, format: QuantisedFormat) -> Found:
        storage = storage_of(format)

        def name_of(kind: str) -> str:
            choices = [module + ending for ending in storage.names[kind]]
            return next((name for name in choices if self._names.place(name)), choices[-1])

        if isinstance(format, PackedIntegers):
            format = format.replace(reordered=self._is_scattered(name_of("groups"), shape, format))
            if not format.zero_points and self._names.place(name_of("zeros")):
                raise UserError(f"{self._model} has {name_of('zeros')}, which its config denies")
        planes = {
            kind: self._plane(
                name_of(kind), plane.shape, storage.transposed, floats=kind == "scales"
            )
            for kind, plane in format.planes(shape).items()
        }
        for kind in planes.keys() - {"scales"}:
            if planes[kind].dtype != planes["weight"].dtype:
                raise UserError(f"{self._model} must store {name_of(kind)} as {storage.codes}")
        if not isinstance(format, Mxfp4):
            format = format.replace(scale_dtype=planes["scales"].dtype)
        return Found(format, planes)

    def _is_scattered(self, name: str, shape: Shape, format: PackedIntegers) -> bool:
        """By the tensor itself, which many checkpoints have although their groups are in order."""
        if not self._names.place(name):
            return format.reordered
        inputs, group = shape[1], format.group or shape[1]
        stored = self._plane(name, (1, inputs), False, floats=False)
        groups = stored.read(self._contents.files)[0]
        if int(groups.max()) * group >= inputs:
            raise UserError(f"{self._model} has groups in {name} that do not fit its group_size")
        is_in_order = np.array_equal(groups, np.arange(inputs) // group)
        # An expert that saw no token is in order by chance, and must stay like the others.
        return not is_in_order or (format.reordered and ".experts." in name)

    def _plane(self, wanted: str, shape: Shape, transposed: bool, *, floats: bool) -> Stored:
        if (place := self._names.place(wanted)) is None:
            raise UserError(
                f"{self._model} lacks the tensor {wanted}, which its config calls for; "
                "check that the weights are complete and belong to this config"
            )
        name, member = place
        stored = self._contents.tensors.get(name)
        if stored is None or floats != (stored.dtype in DTYPE_BYTES):
            raise UserError(
                f"{self._model} stores {name} as {self._contents.kinds.get(name)}; use floats, or "
                "check that config.json has the `quantization_config` that belongs to the weights"
            )
        self.used.add(name)
        expected = shape[::-1] if transposed else shape
        found: Stored | None = stored
        if member is not None:
            found = (
                stored.select(member)
                if len(stored.shape) > 1 and member < stored.shape[0]
                else None
            )
        if found and len(found.shape) == 1 and expected[::-1] == (1, *found.shape):
            found = found.as_row().transpose()
        elif found and len(expected) == 2 != len(found.shape):
            found = found.as_matrix(expected)
        if found is None or found.shape != expected:
            wanted_shape = f"{'' if member is None else 'a stack of '}{list(expected)}"
            raise UserError(
                f"{self._model} stores {name} with the shape {list(stored.shape)}, but its config "
                f"calls for {wanted_shape}; check that the weights belong to this config"
            )
        return found.transpose() if transposed else found
