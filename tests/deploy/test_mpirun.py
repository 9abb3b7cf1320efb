"""A plain `ftworker` under mpirun, started as docs/deployment.md says."""

import os
from contextlib import contextmanager, suppress
from signal import SIGKILL

import psutil
import pytest

from tests.support.checkpoints import reference_greedy
from tests.support.cluster import BIN, Cluster, Daemon
from tests.support.network import in_own_network

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


@contextmanager
def two_ranks(cluster, *arguments):
    """Yield their processes, once they form a pipeline. Each leads a process group."""
    command = ["mpirun", "-n", 2, "--oversubscribe", "-x", "FT_COORDINATOR", *arguments]
    env = {"FT_COORDINATOR": cluster.settings["cluster_listen"]} | AS_ROOT
    mpirun = cluster.workers["mpirun"] = Daemon(command, cluster.folder / "mpirun.log", env)
    children = psutil.Process(mpirun.pid).children
    try:
        cluster.wait_ready(stages=2)
        yield children()
    finally:
        for rank in children():
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, SIGKILL)
        mpirun.end()


@pytest.mark.slow
@in_own_network
def test_ranks_form_a_pipeline_and_outlive_each_other(tmp_path, tiny_llama):
    expected = reference_greedy(tiny_llama, [3, 1, 4], 12)[0]
    with Cluster(tmp_path, tiny_llama, stages=2, wait=False) as cluster:

        def serves(stages):
            cluster.wait_ready(stages)
            return list(cluster.generate([3, 1, 4], max_new_tokens=12).token_ids) == expected

        def kill(worker):
            before = cluster.status().failovers
            worker.kill()
            cluster.wait_until(lambda status: status.failovers > before)

        with two_ranks(cluster, BIN / "ftworker"):
            assert serves(stages=2)
        cluster.wait_until(lambda status: not status.workers)

        loop = f"until {BIN / 'ftworker'}; do sleep 1; done"
        with two_ranks(
            cluster, "--enable-recovery", "--bind-to", "none", "sh", "-c", loop
        ) as ranks:
            [victim], [bystander] = (rank.children() for rank in ranks)
            kill(victim)
            assert serves(stages=2)

            # The whole rank goes, and mpirun sees that.
            [successor] = ranks[0].children()
            ranks[0].kill()
            kill(successor)
            ranks[0].wait(60)
            assert serves(stages=1)
            assert ranks[1].children() == [bystander]
