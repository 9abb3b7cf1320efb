"""`ftcoord plan` needs a model's config, and none of its weights."""

import shutil
import subprocess

from tests.support.cluster import BIN


def test_plan_shows_the_split_and_what_each_stage_needs(tmp_path, tiny_llama):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    command = [BIN / "ftcoord", "plan", "--model", tmp_path, "--set", "stages=2"]
    lines = subprocess.check_output([*command, "--memory=1GiB,900KiB,1KiB"], text=True).splitlines()
    # In float32: a table is 520 * 64, a layer 64 * (192 + 3 * 160 + 2), a context 2048 * 2 * 32.
    table, layer, context = 4 * 520 * 64, 4 * 64 * 674, 4 * 2048 * 64
    first, second = (line.split() for line in lines[2:4])
    assert (first[:3], second[:3]) == (["0", "worker-1", "0-2"], ["1", "worker-2", "3-3"])
    assert first[3:7] == [
        *(f"{(table + 3 * layer) / 1024:.1f}", "KiB"),
        *(f"{(table + 3 * (layer + context)) / 1024**2:.1f}", "MiB"),
    ]
    assert lines[-1] == "worker-3 is a spare."
