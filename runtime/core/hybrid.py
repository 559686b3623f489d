"""One cache manager over several, for a model that has sliding windows or recurrent layers."""

from collections.abc import Sequence

from precast.runtime.core.kv_cache import CacheManager, FullAttentionManager, StateManager
from precast.runtime.core.recurrent import RecurrentManager
from precast.runtime.core.request import Chunk, Request
from precast.runtime.core.sliding_window import SlidingWindowManager
from precast.runtime.executor.step import Segment
from precast.runtime.plan.cache_size import MARGIN_PAGES, CacheSize


def make_cache_manager(size: CacheSize, *, page_size: int, step_tokens: int, prefix_cache: bool) -> CacheManager:
    """Return the manager of an executor's pools."""
    full = FullAttentionManager(size.pages, page_size=page_size, prefix_cache=prefix_cache)
    windows = [
        SlidingWindowManager(
            pages, window=window, page_size=page_size, step_tokens=step_tokens, prefix_cache=prefix_cache
        )
        for window, pages in size.window_pages.items()
    ]
    recurrent = RecurrentManager(size.slots, page_size=page_size, prefix_cache=prefix_cache) if size.slots else None
    return HybridManager(full, windows, recurrent, page_size) if windows or recurrent else full


class HybridManager(CacheManager):
    """A request has room, or a prefix hit, only where it has in every pool.

    `full` is there even if no layer has full attention. Its pages then take no memory, but still count the tokens of
    `--kv-cache-tokens`, show where two prompts part, and serve a draft model.
    """

    def __init__(
        self,
        full: FullAttentionManager,
        windows: Sequence[SlidingWindowManager],
        recurrent: RecurrentManager | None,
        page_size: int,
    ) -> None:
        self.full = full
        self.windows = windows
        self.recurrent = recurrent
        self._page_size = page_size
        self._managers: list[StateManager] = [full, *windows, *([recurrent] if recurrent else [])]
        self.pools = [manager.pool for manager in self._managers]

    def find_longest_cache_hit(self, request: Request) -> int:
        shared = hit = self.full.find_longest_cache_hit(request)
        limit = None
        while hit != limit:
            limit = hit
            for manager in self._managers[1:]:
                hit = manager.find_hit_within(request, hit)
        if hit + MARGIN_PAGES * self._page_size < shared < request.num_prompt_tokens:
            request.num_shared_tokens = shared
        return hit

    def can_allocate(self, request: Request, *, cached: int = 0, freeing: Sequence[Request] = ()) -> bool:
        if self._is_within_page(request):
            return True
        return all(manager.can_allocate(request, cached=cached, freeing=freeing) for manager in self._managers)

    def allocate(self, request: Request, *, cached: int = 0) -> None:
        if not self._is_within_page(request):
            for manager in self._managers:
                manager.allocate(request, cached=cached)

    def reserve(self, request: Request, count: int) -> int:
        for manager in self._managers:
            count = manager.reserve(request, count)
        return count

    def roll_back(self, request: Request) -> None:
        for manager in self._managers:
            manager.roll_back(request)

    def publish(self, request: Request, start: int, stop: int) -> None:
        if start // self._page_size < stop // self._page_size:
            for manager in self._managers:
                manager.publish(request, start, stop)
        elif self.recurrent:
            self.recurrent.publish(request, start, stop)

    def free(self, request: Request) -> None:
        for manager in self._managers:
            manager.free(request)

    def page_table(self, request: Request, stop: int) -> Sequence[int]:
        return self.full.page_table(request, stop)

    def begin_step(self, chunk: Chunk) -> Segment:
        request, start, stop, num_logits, _ = chunk
        page_table = self.full.page_table(request, stop)
        window_tables = [manager.table(request, start, stop) for manager in self.windows]
        read, writes = self.recurrent.begin_step(request, start, stop) if self.recurrent else (0, None)
        return Segment(start, chunk.tokens, page_table, num_logits, request.needs_logits, window_tables, read, writes)

    def _is_within_page(self, request: Request) -> bool:
        """Return whether a running request's one pending token follows another in its page, and so has room."""
        computed = request.num_computed_tokens
        return computed % self._page_size != 0 and computed + 1 == len(request.tokens)
