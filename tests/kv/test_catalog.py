"""A stage names to the next coordinator only the blocks that still hold what they were said to."""

from array import array

import pytest

from ftcluster.steps import Row, Step
from ftcluster.v1 import cluster_pb2 as wire
from ftcoord.engine.blocks import BlockPool, Published
from ftworker.kv.catalog import Catalog


def step(number, start=0, blocks=(), copies=()):
    tokens = array("i", [0] * (16 * len(blocks) - start))
    return Step(1, number, [Row(1, start, tokens, array("i", blocks))], list(copies))


def name(catalog, after, *blocks):
    generations, keys = [100 * after + each for each in blocks], [bytes([each]) for each in blocks]
    catalog.add(wire.Catalog(step=after, blocks=blocks, generations=generations, keys=keys))


def run(catalog, step):
    assert catalog.begin(step)
    catalog.finish(step)


@pytest.fixture
def catalog():
    """Its first step has filled the blocks 4 and 5."""
    catalog = Catalog(epoch=1, replica=2)
    run(catalog, step(1, blocks=[4, 5]))
    return catalog


def test_a_block_that_is_only_read_keeps_its_name(catalog):
    name(catalog, 1, 4, 5)
    run(catalog, step(2, start=32, blocks=[4, 5, 6]))
    expected = {"blocks": [4, 5], "generations": [104, 105], "keys": [b"\4", b"\5"]}
    assert catalog.close() == wire.Catalog(epoch=1, replica=2, **expected)
    assert not catalog.begin(step(3, blocks=[4]))


@pytest.mark.parametrize("reuse", [step(2, start=31, blocks=[4, 5]), step(2, copies=[(4, 5)])])
@pytest.mark.parametrize("name_is_late", [False, True])
def test_a_block_loses_its_name_when_a_step_begins_to_reuse_it(catalog, reuse, name_is_late):
    if not name_is_late:
        name(catalog, 1, 4, 5)
    assert catalog.begin(reuse)
    if name_is_late:
        name(catalog, 1, 4, 5)
    assert catalog.close().blocks == [4]


@pytest.mark.parametrize(("is_finished", "expected"), [(True, [205]), (False, [])])
def test_a_new_name_stands_once_this_rank_has_finished_its_step(catalog, is_finished, expected):
    name(catalog, 1, 5)
    catalog.begin(step(2, blocks=[5]))
    name(catalog, 2, 5)
    if is_finished:
        catalog.finish(step(2))
    assert catalog.close().generations == expected


def test_an_inherited_pool_finds_its_blocks_and_gives_out_the_others_first():
    pool = BlockPool.inherited([Published(3, 70, b"new"), Published(1, 60, b"old")])
    pool.audit()
    assert (pool.find(b"old"), pool.find(b"new")) == (1, 3)
    assert pool.generations().tolist() == [0, 60, 0, 70]
    assert ({pool.allocate(), pool.allocate()}, pool.allocate()) == ({0, 2}, 1)
    pool.publish(0, b"newest")
    assert pool.generations()[0] > 70
