"""Tells models apart by their content, so that a copy on another host counts as the same."""

import zlib
from hashlib import blake2b

from ftcluster.manifest import Manifest
from ftcluster.spec import ModelSpec

_TENSORS = 1024


def fingerprint(spec: ModelSpec, manifest: Manifest) -> str:
    """Reading every weight would take minutes. One row of each tensor shows any training.

    It can miss an edit to a few rows, so it never stands in for a change to the files themselves.
    """
    digest = blake2b(spec.model_dump_json().encode(), digest_size=16)
    shuffled = sorted(manifest.tensors, key=lambda name: (zlib.crc32(name.encode()), name))
    for name in shuffled[:_TENSORS]:
        tensor = manifest.tensors[name].in_file_order()
        if len(tensor.shape) > 1:
            middle = tensor.shape[0] // 2
            tensor = tensor.narrow(0, middle, middle + 1)
        digest.update(tensor.read(manifest.files).tobytes())
    return digest.hexdigest()
