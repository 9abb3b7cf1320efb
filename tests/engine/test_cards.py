"""NCCL refuses two ranks on one card, so no plan may put them there."""

from itertools import product
from types import SimpleNamespace

import pytest

from ftcluster.shards import Role
from ftcoord.engine.layout import Worker
from ftcoord.engine.placement import Capacity, DoesNotFit
from ftcoord.engine.replica_policy import ReplicaPolicy
from tests.engine.symbolic import make_placer, make_spec


def on_cards(cards):
    """A worker for each letter, which names its card. A dash is a CPU."""
    return [
        Worker(f"{card}{number}", Capacity((1 << 40) + ord(card)), card=card.strip("-"))
        for number, card in enumerate(cards)
    ]


def stages_of(workers, *, ranks=2, stages=1, replicas=1, strict=True):
    """The cards of each stage."""
    policy = ReplicaPolicy(
        make_placer(make_spec(heads=6, layer_values=1224), ranks=ranks), stages, replicas
    )
    layouts = policy.choose(workers, lambda *_: True, [], strict=strict)
    groups = [group for layout in layouts for group in layout.groups]
    return sorted("".join(sorted(worker.name[0] for worker in group)) for group in groups)


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_worker_is_used_if_the_cards_allow_and_no_stage_has_a_card_twice(ranks):
    for cards in product("abc", repeat=2 * ranks):
        if max(map(cards.count, "abc")) <= 2:
            stages = stages_of(on_cards(cards), ranks=ranks, stages=2)
            assert [len(set(stage)) for stage in stages] == [ranks, ranks], cards
        else:
            with pytest.raises(DoesNotFit, match="a GPU each"):
                stages_of(on_cards(cards), ranks=ranks, stages=2)


@pytest.mark.parametrize("stages", [1, "auto"])
def test_replicas_each_get_one_worker_of_each_card(stages):
    assert stages_of(on_cards("aabb"), stages=stages, replicas=2) == ["ab", "ab"]


@pytest.mark.parametrize(("cards", "stages"), list(product(["aa", "a-"], [1, "auto"])))
def test_workers_that_cannot_be_ranks_are_refused_with_the_reason(cards, stages):
    with pytest.raises(DoesNotFit, match="a GPU each, or must all be on CPUs"):
        stages_of(on_cards(cards), stages=stages)


def test_cpus_and_gpus_form_stages_of_their_own():
    assert stages_of(on_cards("a-b-"), stages=2) == ["--", "ab"]


def test_a_lost_rank_is_not_replaced_from_the_card_of_the_one_that_is_left():
    workers = on_cards("bba")
    workers[0].holds = Role(range(len(make_spec().layers)), 0, 2)
    assert stages_of(workers) == ["ab"]


def test_a_manual_split_is_refused_at_the_start_and_set_aside_later():
    written = [SimpleNamespace(workers=["a0", "a1"], layers=len(make_spec().layers))]
    with pytest.raises(DoesNotFit, match="a0 and a1 cannot form a stage"):
        stages_of(on_cards("aab"), stages=written)
    assert stages_of(on_cards("aab"), stages=written, strict=False) == ["ab"]
