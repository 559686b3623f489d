"""The choice of a replica, and of how many to have."""

import random
from types import SimpleNamespace

import pytest

from precast.runtime.cluster.routing import SLACK_REQUESTS, SLACK_SHARE, PrefixIndex, choose_replica
from precast.runtime.cluster.scaling import DEMAND, wanted_replicas


def keys(pages):
    return [bytes(pages[: i + 1]) for i in range(len(pages))]


@pytest.mark.parametrize("seed", range(10))
def test_an_index_finds_the_longest_prefix_that_it_still_holds(seed):
    rng = random.Random(seed)
    index = PrefixIndex(size := rng.randint(1, 40))
    for _ in range(200):
        own = keys(rng.choices(range(2), k=rng.randint(0, 12)))
        assert index.count_cached(own) == sum(key in index._keys for key in own)
        index.add(own)
        assert index.count_cached(own) == min(len(own), size) and len(index._keys) <= size


@pytest.mark.parametrize("seed", range(10))
def test_no_prefix_however_long_overloads_a_replica(seed):
    rng = random.Random(seed)
    shared = [0] * rng.choice([0, 3, 200])
    indexes = [PrefixIndex(10_000) for _ in range(rng.randint(2, 6))]
    loads = [0] * len(indexes)
    for number in range(250):
        own = keys([*shared, number])
        chosen = choose_replica(own, dict(enumerate(zip(indexes, loads, strict=True))))
        indexes[chosen].add(own)
        loads[chosen] += 1
        assert max(loads) <= min(loads) * (1 + SLACK_SHARE) + SLACK_REQUESTS + 1
    assert max(loads) - min(loads) <= 1


def test_a_conversation_goes_back_to_its_cache_until_that_replica_is_much_busier():
    own, other = PrefixIndex(100), PrefixIndex(100)
    own.add(history := keys(list(range(50))))
    chosen = [choose_replica(history, {"other": (other, 4), "own": (own, load)}) for load in (4, 13, 14)]
    assert chosen == ["own", "own", "other"]


@pytest.mark.parametrize(("demands", "wanted"), [({}, 3), ({"a": 0.2, "b": 0.3}, 1), ({"a": 1.5, "b": 2.1}, 4)])
def test_as_many_replicas_are_wanted_as_the_requests_fill(demands, wanted):
    context = SimpleNamespace(aggregated_metrics={DEMAND: demands}, target_num_replicas=3)
    assert wanted_replicas(context) == (wanted, {})
