"""What a coordinator tells a worker of the model that it serves."""

from __future__ import annotations

from dataclasses import dataclass

from ftcluster.manifest import Manifest
from ftcluster.shards import Role
from ftcluster.spec import ModelSpec
from ftcluster.v1 import cluster_pb2 as wire


@dataclass(frozen=True)
class Model:
    id: str
    spec: ModelSpec
    manifest: Manifest
    vocabulary: bytes
    draft: Model | None = None

    @classmethod
    def decode(cls, message: wire.Model) -> Model:
        return cls(
            id=message.id,
            spec=ModelSpec.model_validate_json(message.spec_json),
            manifest=Manifest.model_validate_json(message.manifest_json),
            vocabulary=message.vocabulary,
            draft=cls.decode(message.draft) if message.HasField("draft") else None,
        )

    @property
    def whole(self) -> Role:
        return Role(range(len(self.spec.layers)))

    def draft_for(self, role: Role) -> Model | None:
        """A draft model lives with the worker that samples."""
        samples = role.rank == 0 and role.layers.stop == len(self.spec.layers)
        return self.draft if samples else None
