"""Real daemons with what a locked-down container gives them."""

import os
import pwd
import subprocess
from contextlib import ExitStack

import pytest

from tests.hosts.containers import (
    UNKNOWN_USER,
    bare,
    needs_root,
    version_1_limits,
    version_2_limits,
)
from tests.support.checkpoints import reference_greedy
from tests.support.cluster import BIN, PATIENCE_S, Cluster, Daemon

pytestmark = pytest.mark.slow

GIB = 1 << 30


@pytest.fixture(autouse=True)
def able():
    needs_root()
    with pytest.raises(KeyError):
        pwd.getpwuid(UNKNOWN_USER)


def test_an_unknown_user_on_a_read_only_root_plans_within_its_limits_and_serves(
    tmp_path, tiny_llama
):
    cluster = Cluster(tmp_path, tiny_llama, stages=2)
    ftworker = [BIN / "ftworker", "--cpu", f"--coordinator={cluster.settings['cluster_listen']}"]
    ftworker += ["--listen=127.0.0.1:0"]

    def start(name, *prefix, flags=()):
        cluster.workers[name] = Daemon([*prefix, *ftworker, *flags], tmp_path / f"{name}.log", {})
        return cluster.workers[name]

    with version_1_limits(cores=1, memory=2 * GIB) as enforced, ExitStack() as stack:
        stack.push(cluster)
        cluster.start_coordinator(prefix=bare())
        # The first reads the model's files. The second has a volume, and is sent its weights.
        if enforced:
            small = start("small", *enforced, *bare())
        else:
            small = start("small", *bare(then=version_2_limits(tmp_path / "small", 1, 2 * GIB)))
        (volume := tmp_path / "volume").mkdir()
        mounts = [("-t", "tmpfs", "none", folder) for folder in (volume, tiny_llama)]
        limits = version_2_limits(tmp_path / "large", cores=1.5, memory=4 * GIB)
        large = start("large", *bare(*mounts, then=limits), flags=[f"--cache-dir={volume}"])

        status = cluster.wait_ready(stages=2)
        output = cluster.generate([3, 1, 4], max_new_tokens=12)
        assert list(output.token_ids) == reference_greedy(tiny_llama, [3, 1, 4], 12)[0]

        least, most = sorted(worker.memory_bytes for worker in status.workers)
        assert GIB < least < 1.5 * GIB and 2.5 * GIB < most < 3 * GIB
        first, second = sorted(worker.name for worker in status.workers)
        assert second == f"{first}-2"
        assert "on 1 thread," in small.log and "on 1 thread," in large.log
        assert "received" in large.log and "received" not in small.log
        for daemon in (small, large, cluster.coordinator):
            for folder in ("/", "/tmp", "/var/tmp", "/dev/shm"):
                assert os.statvfs(f"/proc/{daemon.pid}/root{folder}").f_flag & os.ST_RDONLY

        # With neither the files nor a volume, a worker says what it needs.
        large.end()
        homeless = start("homeless", *bare(mounts[1]))
        assert homeless.wait(PATIENCE_S) == 2
        assert "--cache-dir" in homeless.log.splitlines()[-1] and "Traceback" not in homeless.log


def test_a_coordinator_names_the_folder_that_it_lacks(tmp_path, tiny_llama):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(tiny_llama / name)
    (tmp_path / "vocab.json").write_text('{"a": 0}')  # which only transformers can load
    for model, cure in [(tmp_path, "set TMPDIR"), ("org/model", "set HF_HOME")]:
        command = [*bare(), "HF_HUB_OFFLINE=1", BIN / "ftcoord", "fetch", "--model", model]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
        [line] = result.stderr.splitlines()
        assert (result.returncode, cure in line) == (2, True), line
