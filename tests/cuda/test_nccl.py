"""Tensor parallelism on the emulated card: graphs that hold collectives, and the ways out."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ftworker.ranks
from ftcluster.network import Address
from ftcluster.shards import Role
from ftops.cuda import CudaOps
from ftworker.model import graphs
from ftworker.ranks import NcclGroup, RanksLost, host_rendezvous
from tests.cuda.nccl import Nccl
from tests.cuda.test_runner import LAYERS, PROMPT, greedy_step, make_runner
from tests.support.checkpoints import reference_greedy

pytestmark = pytest.mark.slow

ROLES = [Role(range(LAYERS), rank, 2) for rank in range(2)]


@pytest.fixture
def nccl(card, monkeypatch):
    monkeypatch.setattr(graphs, "_SIZES", (1, 4))
    stand_in = Nccl(card).install(monkeypatch)
    yield stand_in
    assert not stand_in.broken


@pytest.fixture
def gave_up(monkeypatch):
    exited = threading.Event()
    monkeypatch.setattr(ftworker.ranks, "exit_now", lambda status: exited.set())
    return exited


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as threads:
        yield threads


@pytest.fixture
def connect(nccl, gave_up):
    store = host_rendezvous("127.0.0.1")

    def connected(group):
        group.connect(Address("127.0.0.1", store.port), "127.0.0.1", epoch=1)
        return group

    return connected


def new_group(role):
    return NcclGroup(role, torch.device("cpu"))


def start_ranks(model, pool, connect):
    groups = list(pool.map(connect, map(new_group, ROLES)))

    def start(role, group):
        return make_runner(model, CudaOps(0), role=role, ranks=group)

    return groups, list(pool.map(start, ROLES, groups))


def test_a_small_step_is_one_replay_with_no_collective_from_python(
    card, nccl, tiny_llama, pool, connect
):
    _, (leader, follower) = start_ranks(tiny_llama, pool, connect)
    tokens, computed, costs = list(PROMPT), 0, []
    for _ in range(4):
        card.replays, before = 0, nccl.communicators[0].calls
        row, sample = greedy_step(leader, tokens, computed)
        followed = pool.submit(follower.forward, [row], None)
        computed = len(tokens)
        tokens.append(sample()[0].token)
        followed.result()
        costs.append((card.replays, nccl.communicators[0].calls - before))
    assert tokens[len(PROMPT) :] == reference_greedy(tiny_llama, PROMPT, 4)[0]
    assert costs == [(0, 1 + 2 * LAYERS), (2, 0), (2, 0), (2, 0)]  # the prompt has no graph


def test_closing_ends_a_replay_that_waits_for_a_lost_rank(nccl, tiny_llama, pool, connect):
    (group, _), runners = start_ranks(tiny_llama, pool, connect)
    row = greedy_step(runners[0], PROMPT[:1], 0)[0]
    stuck = pool.submit(runners[0].forward, [row], None)
    nccl.wait_for(lambda: nccl.is_waiting(0))
    group.close()
    stuck.result(timeout=60)
    with pytest.raises(RanksLost):
        group.reduce(torch.zeros(1))

    assert not nccl.communicators[0].aborted, "the graphs still hold it"
    runners.clear()
    group.release()
    assert nccl.communicators[0].aborted


def test_a_call_that_never_returns_is_not_aborted_under_it_and_the_worker_exits(
    nccl, pool, connect, gave_up, monkeypatch
):
    monkeypatch.setattr(ftworker.ranks, "_ABORT_TIMEOUT_S", 0.1)
    group, peer = pool.map(connect, map(new_group, ROLES))
    pool.submit(group.reduce, torch.zeros(1))
    nccl.wait_for(lambda: nccl.is_waiting(0))
    group.close()
    assert gave_up.wait(60)
    assert not nccl.communicators[0].aborting
    peer.reduce(torch.zeros(1))
    nccl.wait_for(lambda: nccl.communicators[0].aborted)


def test_a_worker_that_comes_back_in_time_stays(pool, connect, gave_up, monkeypatch):
    monkeypatch.setattr(ftworker.ranks, "_ABORT_TIMEOUT_S", 3600)
    group, _ = pool.map(connect, map(new_group, ROLES))
    group.close()
    group.release()
    group._deadline.join(60)
    assert not (group._deadline.is_alive() or gave_up.is_set())


def test_closing_ends_a_wait_to_connect_and_the_late_communicator_is_aborted(nccl, pool, connect):
    group = new_group(ROLES[0])
    connecting = pool.submit(connect, group)
    nccl.wait_for(lambda: nccl.is_waiting(0) and group.waiting)
    group.close()
    with pytest.raises(RanksLost):
        connecting.result(timeout=60)
    group.release()
    connect(new_group(ROLES[1]))
    nccl.wait_for(lambda: nccl.communicators[0].aborted)
