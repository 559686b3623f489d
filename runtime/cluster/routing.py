"""Choose a replica for a request: the one that has most of its prompt cached, unless that one is much busier."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TypeVar

SLACK_REQUESTS = 8
SLACK_SHARE = 0.25
PAGES_PER_REQUEST = 1  # what one more open request weighs, against pages that must be computed again
MAX_PAGES = 1 << 16  # that are remembered of one replica, however large its cache

Replica = TypeVar("Replica")


class PrefixIndex:
    """The front's picture of a replica's prefix cache: the pages that it was last sent, by their chained hashes."""

    def __init__(self, num_pages: int) -> None:
        self._num_pages = min(num_pages, MAX_PAGES)
        self._keys: OrderedDict[bytes, None] = OrderedDict()  # least recently used first

    def add(self, keys: Sequence[bytes]) -> None:
        """Record a sequence's pages. Its last are forgotten first, so a page is here only if all before it are."""
        for key in reversed(keys):
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._num_pages:
            self._keys.popitem(last=False)

    def count_cached(self, keys: Sequence[bytes]) -> int:
        """Return how many of a sequence's first pages are here."""
        return bisect_left(keys, True, key=lambda key: key not in self._keys)


def is_overloaded(load: int, least: int) -> bool:
    """Return whether a replica with this many open requests gets no more, while another has only `least`."""
    return load > least * (1 + SLACK_SHARE) + SLACK_REQUESTS


def choose_replica(keys: Sequence[bytes], replicas: Mapping[Replica, tuple[PrefixIndex, int]]) -> Replica:
    """Return the best of some replicas, each with its index and its open requests. A tie goes to the first."""
    least = min(load for _, load in replicas.values())
    costs = {
        replica: PAGES_PER_REQUEST * load - index.count_cached(keys)
        for replica, (index, load) in replicas.items()
        if not is_overloaded(load, least)
    }
    return min(costs, key=costs.__getitem__)
