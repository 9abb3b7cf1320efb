"""A worker's `weights-v1` cache is filed under a checkpoint's id, so no release may change one."""

import json

import pytest

from ftcoord.checkpoints.repository import Repository
from tests.checkpoints.support import DATA, VARIANTS, tiny_variant
from tests.support.checkpoints import open_model

# As release 7d88fba gave them, with the files' own part of an id held fixed.
RELEASED_IDS = json.loads((DATA / "released-ids.json").read_text())


@pytest.mark.parametrize("name", RELEASED_IDS)
def test_a_checkpoint_keeps_the_id_that_it_was_released_with(tmp_path, monkeypatch, name):
    monkeypatch.setattr(Repository, "version", lambda *_: "fixed")
    folder = tiny_variant(name, tmp_path) if name in VARIANTS else DATA / name
    assert open_model(folder).manifest.id == RELEASED_IDS[name]
