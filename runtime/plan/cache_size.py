"""The pools that hold sequences' state, as an executor allocates them and the cache managers hand them out.

There is a pool of pages for full attention, one for each sliding window, and a pool of slots for recurrent state. The
first grows with the tokens that are held, and the others with the number of sequences.
"""

from collections.abc import Mapping
from dataclasses import dataclass

MARGIN_PAGES = 1
"""How far before its end a prompt or a reply can be resumed, since a chat template may rewrite its last tokens."""

SNAPSHOTS_PER_SEQUENCE = 3  # one where its prompt ends, and two that follow its reply
MIN_SNAPSHOTS = 32  # that the prefix cache may keep, however few sequences run at once


@dataclass(frozen=True)
class CacheSize:
    """The length of each pool."""

    pages: int
    window_pages: Mapping[int, int]  # by window. One that is not here uses the page tables of full attention
    slots: int  # besides slot 0, which is zeros

    def num_pages(self, window: int | None) -> int:
        """Return the length of a cache that has this window."""
        return self.pages if window is None else self.window_pages.get(window, self.pages)


def max_snapshots(sequences: int) -> int:
    """Return how many snapshots the prefix cache may keep, once this many sequences have run at once."""
    return max(MIN_SNAPSHOTS, SNAPSHOTS_PER_SEQUENCE * sequences)
