"""Cache managers, which decide where each request's state lies. The scheduler only asks for room and frees it."""

from array import array
from collections.abc import Sequence
from typing import Protocol

from precast.runtime.core.pages import PagePool
from precast.runtime.core.request import Chunk, Request
from precast.runtime.executor.step import Segment


class Allocator(Protocol):
    """Finds room for the state of every running request. Sizes and positions are in tokens."""

    def can_allocate(self, request: Request, *, cached: int = 0, freeing: Sequence[Request] = ()) -> bool:
        """Return whether `allocate` would succeed, or could once the requests in `freeing` were freed."""

    def allocate(self, request: Request, *, cached: int = 0) -> None:
        """Make room for a request's next step, at least. A waiting request takes its first `cached` from the cache."""

    def reserve(self, request: Request, count: int) -> int:
        """Make room for up to `count` draft tokens from what is free, and return how many have a place."""

    def roll_back(self, request: Request) -> None:
        """Give back the room that only rejected draft tokens were in."""

    def publish(self, request: Request, start: int, stop: int) -> None:
        """Offer later requests what a step has just computed of this one."""

    def free(self, request: Request) -> None:
        """Give back all of a request's room."""


class StateManager(Allocator, Protocol):
    """Keeps one kind of state, in one pool."""

    pool: PagePool

    def find_hit_within(self, request: Request, limit: int) -> int:
        """Return the last position up to `limit` from which a waiting request can go on with what is cached."""


class CacheManager(Allocator, Protocol):
    """Keeps all of a model's state. It is all that the scheduler knows of memory."""

    pools: list[PagePool]

    @property
    def usage(self) -> float:
        """The share of the fullest pool that running requests hold, from 0 to 1."""
        return max(pool.num_used / pool.num_pages for pool in self.pools)

    def find_longest_cache_hit(self, request: Request) -> int:
        """Return how many of a waiting request's first tokens need not be computed again."""

    def page_table(self, request: Request, stop: int) -> Sequence[int]:
        """Return the full-attention pages of a request's positions before `stop`."""

    def begin_step(self, chunk: Chunk) -> Segment:
        """Say where a chunk reads and writes its state. It is called once for each chunk, which must then run."""


class FullAttentionManager(CacheManager, StateManager):
    """Keeps every token's keys and values, in pages that requests with the same prefix and owner share."""

    def __init__(self, num_pages: int, *, page_size: int, prefix_cache: bool) -> None:
        self.pool = PagePool(num_pages)
        self.pools = [self.pool]
        self._page_size = page_size
        self._prefix_cache = prefix_cache
        self._pages: dict[Request, array[int]] = {}  # arrays, since every step copies them whole

    def find_longest_cache_hit(self, request: Request) -> int:
        return self.find_hit_within(request, request.next_logits_position)

    def find_hit_within(self, request: Request, limit: int) -> int:
        return len(self._cached_pages(request, limit)) * self._page_size

    def can_allocate(self, request: Request, *, cached: int = 0, freeing: Sequence[Request] = ()) -> bool:
        shared = self._cached_pages(request, cached) if cached else []
        missing = self._num_missing(request) - len(shared)
        if freeing:
            return missing <= self.pool.num_free + sum(len(self._pages[other]) for other in freeing)
        return not missing or self.pool.can_allocate(missing, shared)

    def allocate(self, request: Request, *, cached: int = 0) -> None:
        if missing := self._num_missing(request):
            shared = self._cached_pages(request, cached)
            self._pages.setdefault(request, array("i")).extend(self.pool.allocate(missing - len(shared), shared))

    def reserve(self, request: Request, count: int) -> int:
        pages = self._pages[request]
        if (missing := self._num_missing(request, count)) > 0:
            pages.extend(self.pool.allocate(min(missing, self.pool.num_free)))
        return min(count, len(pages) * self._page_size - len(request.tokens))

    def roll_back(self, request: Request) -> None:
        if (spare := -self._num_missing(request)) > 0:
            self.pool.release(self._pages[request][-spare:])
            del self._pages[request][-spare:]

    def publish(self, request: Request, start: int, stop: int) -> None:
        if self._prefix_cache:
            for number in range(start // self._page_size, stop // self._page_size):
                self.pool.publish(self._pages[request][number], request.page_key(number, self._page_size))

    def free(self, request: Request) -> None:
        self.pool.release(self._pages.pop(request))

    def page_table(self, request: Request, stop: int) -> Sequence[int]:
        return self._pages[request][: -(-stop // self._page_size)]

    def begin_step(self, chunk: Chunk) -> Segment:
        request, start, stop, num_logits, _ = chunk
        page_table = self._pages[request][: -(-stop // self._page_size)]
        return Segment(start, chunk.tokens, page_table, num_logits, request.needs_logits)

    def _num_missing(self, request: Request, extra: int = 0) -> int:
        return -(-(len(request.tokens) + extra) // self._page_size) - len(self._pages.get(request, ()))

    def _cached_pages(self, request: Request, stop: int) -> list[int]:
        pages = []
        for number in range(stop // self._page_size if self._prefix_cache else 0):
            if (page := self.pool.find(request.page_key(number, self._page_size))) is None:
                break
            pages.append(page)
        return pages
