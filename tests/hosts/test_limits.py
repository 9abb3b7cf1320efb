"""What a worker makes of control groups and launchers, on hosts that are described to it."""

import math
import os

import pytest

from ftcluster import cgroups, linux
from ftcoord.engine.layout import Worker, capacities_of
from ftcoord.engine.placement import Capacity
from ftworker.cores import share_of_cores

GIB = 1 << 30
NO_V1_LIMIT = "9223372036854771712"


@pytest.fixture
def host(tmp_path):
    """Lays out a process's two files, and its groups' as the kernel does."""

    def lay_out(membership, mounts, files):
        (tmp_path / "cgroup").write_text(membership)
        lines = ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        for root, folder, kind in mounts:
            lines.append(f"30 22 0:26 {root} {tmp_path / folder} ro,nosuid master:4 - {kind}")
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return lay_out


def limits(process):
    return [(each.limit, each.used) for each in cgroups.memory_limits(process)]


def test_version_2_limits_of_a_group_and_of_those_above(host):
    files = {
        "fs/job/memory.max": 8 * GIB,
        "fs/job/memory.stat": "anon 700\nfile 9000\nshmem 20",
        "fs/job/cpu.max": "150000 100000",
        "fs/job/cpuset.cpus.effective": "0-7,16,20-22",
        "fs/job/task/memory.max": "max",
        "fs/job/task/memory.high": 2 * GIB,
        "fs/job/task/cpu.max": "max 100000",
    }
    process = host("0::/job/task\n", [("/", "fs", "cgroup2 cgroup2 rw,nsdelegate")], files)
    assert limits(process) == [(8 * GIB, 720), (2 * GIB, 0)]
    assert (cgroups.cpu_quota(process), cgroups.cpuset_size(process)) == (1.5, 12)


def test_version_1_limits_in_a_container_whose_mounts_start_at_its_own_group(host):
    membership = "5:memory:/docker/a:b\n4:cpu,cpuacct:/docker/a:b\n3:cpuset:/\n0::/\n"
    mounts = [
        ("/", "unified", "cgroup2 cgroup2 rw"),
        ("/", "cpuset", "cgroup cgroup rw,cpuset"),
        ("/docker/a:b", "memory", "cgroup cgroup rw,memory"),
        ("/docker/a:b", "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"),
        ("/docker/other", "elsewhere", "cgroup cgroup rw,memory"),
    ]
    files = {
        "memory/memory.limit_in_bytes": NO_V1_LIMIT,
        "memory/memory.stat": f"hierarchical_memory_limit {GIB}\ntotal_rss 50\ntotal_shmem 3",
        "cpu,cpuacct/cpu.cfs_quota_us": 25000,
        "cpu,cpuacct/cpu.cfs_period_us": 50000,
        "cpuset/cpuset.effective_cpus": "0-63",
    }
    process = host(membership, mounts, files)
    assert limits(process) == [(GIB, 53)]
    assert (cgroups.cpu_quota(process), cgroups.cpuset_size(process)) == (0.5, 64)


@pytest.mark.parametrize("membership", ["", "0::/\n", "1:cpu:/\n", "0::/../outside\n"])
def test_a_host_may_show_no_limits(host, membership):
    mounts = [("/", "fs", "cgroup2 none rw"), ("/", "cpu", "cgroup none rw,cpu")]
    process = host(membership, mounts, {"cpu/cpu.cfs_quota_us": -1, "fs/cpu.max": "max 100000"})
    assert (limits(process), cgroups.cpu_quota(process)) == ([], None)


def test_tasks_share_the_pool_of_the_outermost_group_with_their_limit(monkeypatch):
    job, step, unlimited = (7, GIB, GIB - 100), (8, GIB, 0), (1, int(NO_V1_LIMIT), 0)
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [unlimited, job, step])
    assert list(linux.memory_pools()) == [linux.machine_id(), f"{linux.machine_id()}/7"]
    assert linux.available_memory() <= 100


@pytest.fixture
def share(monkeypatch):
    """On a host of 64 cores."""

    def of(affinity, cpuset=64, quota=None, threads=None, parent=64, **variables):
        monkeypatch.setattr(os, "environ", {key: str(value) for key, value in variables.items()})
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity))
        monkeypatch.setattr(linux, "usable_cores", lambda: list(affinity))
        monkeypatch.setattr(linux, "cpus_of_parent", lambda: parent)
        monkeypatch.setattr(cgroups, "cpuset_size", lambda: cpuset)
        monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
        try:
            return share_of_cores(threads)
        finally:
            monkeypatch.undo()

    return of


@pytest.mark.parametrize(
    "told",
    [
        {"cpuset": 16, "SLURM_NTASKS_PER_NODE": 4},
        {"cpuset": 16, "SLURM_STEP_TASKS_PER_NODE": "5(x2),4", "SLURM_NODEID": 2},
        {"SLURM_CPUS_ON_NODE": 16, "SLURM_STEP_TASKS_PER_NODE": "4(x3)", "SLURM_NODEID": 1},
    ],
)
def test_four_slurm_tasks_on_the_same_16_cores_take_four_each(share, told):
    shares = [share(range(16, 32), SLURM_LOCALID=rank, **told) for rank in range(4)]
    assert [each.threads for each in shares] == [4] * 4
    assert [core for each in shares for core in each.cores] == list(range(16, 32))


def test_a_rank_that_is_bound_to_cores_of_its_own_takes_them_all(share):
    own = (4, [4, 5, 6, 7], 1)
    assert share(range(4, 8), cpuset=16, SLURM_LOCALID=1, SLURM_NTASKS_PER_NODE=4) == own
    assert share(range(4, 8), MPI_LOCALRANKID=1, MPI_LOCALNRANKS=4) == own
    assert share(range(4, 8), LOCAL_RANK=1, LOCAL_WORLD_SIZE=2) == own
    assert share(range(4, 8), SLURM_LOCALID=1) == own


def test_ranks_that_are_bound_to_one_socket_divide_it(share):
    rank = {"OMPI_COMM_WORLD_LOCAL_RANK": 3, "OMPI_COMM_WORLD_LOCAL_SIZE": 4}
    assert share(range(32, 64), **rank) == (16, None, 1)


def test_a_parent_that_is_confined_hands_down_its_cores(share):
    assert share(range(8), parent=8, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2) == (4, [4, 5, 6, 7], 1)
    assert share(range(2), parent=2, LOCAL_RANK=2, LOCAL_WORLD_SIZE=3) == (1, None, 1)


@pytest.mark.parametrize(
    ("quota", "threads", "duty"), [(None, 64, 1), (1, 1, 1), (2.5, 2, 1), (0.25, 1, 0.25)]
)
def test_a_quota_bounds_the_threads_or_slows_the_only_one(share, quota, threads, duty):
    assert share(range(64), quota=quota) == (threads, None, duty)


def test_ranks_divide_a_quota_and_pin_nothing(share):
    assert share(range(64), quota=4, LOCAL_RANK=0, LOCAL_WORLD_SIZE=2) == (2, None, 1)
    assert share(range(64), quota=4, threads=8) == (8, None, 0.5)
    assert share(range(64), quota=math.inf, threads=3, LOCAL_RANK=0).cores is None


@pytest.mark.parametrize(
    ("host_gib", "pods", "planned"),
    [
        (96, [("a", 3), ("b", 24)], [3, 24]),
        (96, [("a", 24), ("a", 20), ("b", 24)], [12, 12, 24]),
        (33, [("a", 24), ("b", 24), ("c", 3)], [15, 15, 3]),
        (48, [("a", 3), ("host", 48)], [3, 45]),
    ],
)
def test_pods_get_what_they_offer_as_far_as_their_node_has_it(host_gib, pods, planned):
    workers = [
        Worker(pod, Capacity(gib), shared_memory=pod, memory_pools={"host": host_gib, pod: gib})
        for pod, gib in pods
    ]
    assert [each.memory_bytes for each in capacities_of(workers).values()] == planned
