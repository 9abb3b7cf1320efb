"""Layers go where they slow the pipeline least, within each worker's memory."""

from itertools import chain, combinations, pairwise
from operator import le

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftcluster.shards import Role
from ftcoord.engine.layout import Worker, capacities_of, choose
from ftcoord.engine.placement import Capacity, DoesNotFit
from tests.engine.symbolic import make_placer, make_spec

ROOMY = Capacity(1 << 40)
examples = settings(max_examples=100, deadline=None, derandomize=True)


def counts(placement):
    return [len(layers) for layers in placement.layers]


def lay_out(placer, workers, most=1000, broken=()):
    def linked(one, other):
        return {one.name, other.name} not in broken

    return choose(placer, workers, capacities_of(workers), linked, 1, min(most, placer.layers))


def names(layout):
    return ["".join(worker.name for worker in group) for group in layout.groups]


@examples
@given(st.integers(1, 130), st.lists(st.floats(1e9, 1e13), min_size=1, max_size=70))
def test_any_layers_over_any_workers_are_each_covered_once(layers, speeds):
    workers = [Worker(str(n), Capacity(1 << 40, speed, speed)) for n, speed in enumerate(speeds)]
    ranges = lay_out(make_placer(make_spec(layers)), workers).placement.layers
    assert list(chain(*ranges)) == list(range(layers))
    assert all(ranges) and len(ranges) == min(layers, len(workers))


@examples
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 9)), min_size=1, max_size=4))
def test_no_other_split_has_a_faster_slowest_stage(stages):
    """Each stage has room for a whole number of layers, and a speed."""
    placer = make_placer(make_spec(12, layer_values=10**6, table_values=0), max_context=16)
    capacities = [Capacity(room * 4_001_000, speed * 1e9, speed * 1e9) for room, speed in stages]
    splits = [
        [b - a for a, b in pairwise([0, *cuts, 12])]
        for cuts in combinations(range(1, 12), len(stages) - 1)
    ]
    fitting = [s for s in splits if all(n <= room for n, (room, _) in zip(s, stages, strict=True))]

    def slowest(split):
        return max(count / speed for count, (_, speed) in zip(split, stages, strict=True))

    if fitting:
        chosen = counts(placer.place(capacities))
        assert chosen in fitting
        assert slowest(chosen) == pytest.approx(min(map(slowest, fitting)))
    else:
        with pytest.raises(DoesNotFit):
            placer.place(capacities)


@examples
@given(
    st.lists(st.integers(1, 9), min_size=4, max_size=10),
    st.lists(st.integers(6, 40), min_size=1, max_size=4),
)
def test_layers_of_unequal_sizes_get_the_best_split_that_fits(sizes, rooms):
    spec = make_spec(layer_values=[size * 10**6 for size in sizes], table_values=0)
    placer, capacities = make_placer(spec, max_context=16), [Capacity(r * 4_001_000) for r in rooms]

    def loads(cuts):
        return [sum(sizes[a:b]) for a, b in pairwise([0, *cuts, len(sizes)])]

    splits = map(loads, combinations(range(1, len(sizes)), len(rooms) - 1))
    if fitting := [split for split in splits if all(map(le, split, rooms))]:
        chosen = loads(layers.start for layers in placer.place(capacities).layers[1:])
        assert chosen in fitting
        assert max(chosen) == min(map(max, fitting))
    else:
        with pytest.raises(DoesNotFit):
            placer.place(capacities)


def test_the_stage_with_the_head_takes_fewer_layers():
    placer = make_placer(make_spec(12, layer_values=1000, table_values=10_000))
    assert counts(placer.place([ROOMY, ROOMY])) == [9, 3]


def test_a_small_head_is_paid_for_by_the_tokens_that_skip_the_last_layer():
    placer = make_placer(make_spec(12, layer_values=1000, table_values=4800))
    assert counts(placer.place([Capacity(1 << 40, 2.5e10, 1e11)] * 2)) == [6, 6]


def test_a_model_that_does_not_fit_says_by_how_much():
    placer = make_placer(make_spec(4, layer_values=1 << 28, table_values=0))
    with pytest.raises(DoesNotFit, match=r"need 1\.0 GiB more than the 3\.0 GiB"):
        placer.place([Capacity(1 << 30), Capacity(2 << 30)])


def test_the_tightest_stage_sets_the_kv_capacity():
    placer = make_placer(make_spec(2, layer_values=1000, table_values=0))
    block = placer.kv_bytes(range(1), 1)
    assert placer.place([ROOMY, Capacity(4000 + 40 * block)]).blocks == 40


def test_workers_on_one_device_divide_its_memory():
    placer = make_placer(make_spec(4, layer_values=1 << 28, table_values=0))
    apart = [Worker(name, Capacity(3 << 30), shared_memory=name) for name in "ab"]
    assert counts(lay_out(placer, apart).placement) == [2, 2]
    with pytest.raises(DoesNotFit):
        lay_out(placer, [Worker(name, Capacity(3 << 30), shared_memory="x") for name in "ab"])


def test_a_spare_fills_the_gap_and_nobody_else_moves():
    held = {"c": range(6, 8), "spare": None, "a": range(3)}
    workers = [Worker(name, ROOMY, holds=layers and Role(layers)) for name, layers in held.items()]
    layout = lay_out(make_placer(make_spec(8)), workers)
    assert (names(layout), counts(layout.placement)) == (["a", "spare", "c"], [3, 3, 2])


def test_a_broken_link_is_routed_around():
    workers = [Worker(name, ROOMY) for name in "abc"]
    order = names(lay_out(make_placer(make_spec()), workers, broken=[{"a", "b"}]))
    assert order in (["a", "c", "b"], ["b", "c", "a"])


def test_a_stages_ranks_share_a_host_where_they_can():
    placer = make_placer(make_spec(heads=2), ranks=2)
    workers = [Worker(name, ROOMY, host) for name, host in zip("abcde", "12321", strict=True)]
    assert sorted(names(lay_out(placer, workers))) == ["ae", "bd"]
