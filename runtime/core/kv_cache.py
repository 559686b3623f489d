"""Cache managers, which decide where each request's state lies. The scheduler only asks for room and frees it."""

from collections.abc import Sequence
from typing import Protocol

from precast.runtime.core.pages import PagePool, page_key
from precast.runtime.core.request import Request


class CacheManager(Protocol):
    """Keeps one kind of sequence state for every running request. Sizes and positions are in tokens."""

    @property
    def usage(self) -> float:
        """The share of the cache that running requests hold, from 0 to 1."""

    def find_longest_cache_hit(self, request: Request) -> int:
        """Return how many of a waiting request's first tokens need not be computed again."""

    def can_allocate(self, request: Request, *, cached: int = 0, freeing: Sequence[Request] = ()) -> bool:
        """Return whether `allocate` would succeed, or could once the requests in `freeing` were freed."""

    def allocate(self, request: Request, *, cached: int = 0) -> None:
        """Make room for all of a request's tokens. A waiting request takes its first `cached` from the cache."""

    def reserve(self, request: Request, count: int) -> int:
        """Make room for up to `count` draft tokens from what is free, and return how many have a place."""

    def roll_back(self, request: Request) -> None:
        """Give back the room that only rejected draft tokens were in."""

    def publish(self, request: Request, start: int, stop: int) -> None:
        """Offer later requests what a step has just computed of this one."""

    def free(self, request: Request) -> None:
        """Give back all of a request's room."""

    def page_table(self, request: Request, stop: int) -> list[int]:
        """Return the pages of a request's positions before `stop`."""


class FullAttentionManager(CacheManager):
    """Keeps every token's keys and values, in pages that requests with the same prefix and owner share."""

    def __init__(self, num_pages: int, *, page_size: int, prefix_cache: bool) -> None:
        self.pool = PagePool(num_pages)
        self._page_size = page_size
        self._prefix_cache = prefix_cache
        self._pages: dict[Request, list[int]] = {}

    @property
    def usage(self) -> float:
        return self.pool.num_used / self.pool.num_pages

    def find_longest_cache_hit(self, request: Request) -> int:
        return len(self._cached_pages(request, request.next_logits_position)) * self._page_size

    def can_allocate(self, request: Request, *, cached: int = 0, freeing: Sequence[Request] = ()) -> bool:
        shared = self._cached_pages(request, cached) if cached else []
        missing = self._num_missing(request) - len(shared)
        if freeing:
            return missing <= self.pool.num_free + sum(len(self._pages[other]) for other in freeing)
        return not missing or self.pool.can_allocate(missing, shared)

    def allocate(self, request: Request, *, cached: int = 0) -> None:
        if missing := self._num_missing(request):
            shared = self._cached_pages(request, cached)
            self._pages.setdefault(request, []).extend(self.pool.allocate(missing - len(shared), shared))

    def reserve(self, request: Request, count: int) -> int:
        pages = self._pages[request]
        if (missing := self._num_missing(request, count)) > 0:
            pages += self.pool.allocate(min(missing, self.pool.num_free))
        return min(count, len(pages) * self._page_size - len(request.tokens))

    def roll_back(self, request: Request) -> None:
        if (spare := -self._num_missing(request)) > 0:
            self.pool.release(self._pages[request][-spare:])
            del self._pages[request][-spare:]

    def publish(self, request: Request, start: int, stop: int) -> None:
        if self._prefix_cache:
            for number in range(start // self._page_size, stop // self._page_size):
                self.pool.publish(self._pages[request][number], self._page_key(request, number))

    def free(self, request: Request) -> None:
        self.pool.release(self._pages.pop(request))

    def page_table(self, request: Request, stop: int) -> list[int]:
        return self._pages[request][: -(-stop // self._page_size)]

    def _num_missing(self, request: Request, extra: int = 0) -> int:
        return -(-(len(request.tokens) + extra) // self._page_size) - len(self._pages.get(request, ()))

    def _cached_pages(self, request: Request, stop: int) -> list[int]:
        pages = []
        for number in range(stop // self._page_size if self._prefix_cache else 0):
            if (page := self.pool.find(self._page_key(request, number))) is None:
                break
            pages.append(page)
        return pages

    def _page_key(self, request: Request, number: int) -> bytes:
        keys = request.page_keys
        while len(keys) <= number:
            start = len(keys) * self._page_size
            keys.append(page_key(keys[-1] if keys else request.owner, request.tokens[start : start + self._page_size]))
        return keys[number]
