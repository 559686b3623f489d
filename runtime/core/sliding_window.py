"""The pages of the layers that share one sliding window. Those behind the window are freed as a sequence goes on."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from precast.runtime.core.kv_cache import StateManager
from precast.runtime.core.pages import PagePool
from precast.runtime.core.request import Request
from precast.runtime.executor.step import WindowTable
from precast.runtime.plan.cache_size import MARGIN_PAGES

QUESTION_PAGES = 16  # another prompt may part this far before a prompt's end, and still find its window


@dataclass(slots=True)
class _Held:
    """A request's pages, and the places at which later requests are likely to resume it."""

    first: int  # the number of `pages[0]` along the sequence
    pages: "array[int]"
    worth_keeping: list[range]  # page numbers


class SlidingWindowManager(StateManager):
    """Holds a request's window and the next step's tokens.

    A page that falls behind is reused at once, so that memory follows the window and not the sequence. The prefix
    cache keeps only the windows where a prompt ends, where a reply ends, and where two prompts part.
    """

    def __init__(self, num_pages: int, *, window: int, page_size: int, step_tokens: int, prefix_cache: bool) -> None:
        """`window` is how many earlier keys a token sees, and `step_tokens` the most that a step computes."""
        self.pool = PagePool(num_pages)
        self._window = window
        self._page_size = page_size
        self._step_tokens = step_tokens
        self._prefix_cache = prefix_cache
        self._held: dict[Request, _Held] = {}

    def find_hit_within(self, request: Request, limit: int) -> int:
        end = number = limit // self._page_size
        while number > self._first_seen(end * self._page_size):
            number -= 1
            if self.pool.find(request.page_key(number, self._page_size)) is None:
                end = number
        return end * self._page_size

    def can_allocate(self, request: Request, *, cached: int = 0, freeing: Sequence[Request] = ()) -> bool:
        if held := self._held.get(request):
            shared = []
            missing = self._end(request, request.num_computed_tokens) - held.first - len(held.pages)
        else:
            shared = self._cached_pages(request, cached)
            missing = self._end(request, cached) - cached // self._page_size
        if freeing:
            return missing <= self.pool.num_free + sum(len(self._held[other].pages) for other in freeing)
        return missing <= 0 or self.pool.can_allocate(missing, shared)

    def allocate(self, request: Request, *, cached: int = 0) -> None:
        if not (held := self._held.get(request)):
            pages = array("i", self.pool.allocate(0, self._cached_pages(request, cached)))
            held = self._held[request] = _Held(self._first_seen(cached), pages, self._worth_keeping(request, cached))
        if (missing := self._end(request, cached or request.num_computed_tokens) - held.first - len(held.pages)) > 0:
            held.pages.extend(self.pool.allocate(missing))

    def reserve(self, request: Request, count: int) -> int:
        held = self._held[request]
        if (missing := -(-(len(request.tokens) + count) // self._page_size) - held.first - len(held.pages)) > 0:
            held.pages.extend(self.pool.allocate(min(missing, self.pool.num_free)))
        return min(count, (held.first + len(held.pages)) * self._page_size - len(request.tokens))

    def roll_back(self, request: Request) -> None:
        held = self._held[request]
        needed = -(-len(request.tokens) // self._page_size) - held.first
        if needed < len(held.pages):
            self.pool.release(held.pages[needed:])
            del held.pages[needed:]

    def publish(self, request: Request, start: int, stop: int) -> None:
        filled = range(start // self._page_size, stop // self._page_size)
        if not filled:
            return
        held = self._held[request]
        for number in filled if self._prefix_cache else ():
            self.pool.publish(held.pages[number - held.first], request.page_key(number, self._page_size))
        while held.first < self._first_seen((filled.stop - MARGIN_PAGES) * self._page_size):
            self.pool.release([page := held.pages.pop(0)])
            if not any(held.first in numbers for numbers in held.worth_keeping):
                self.pool.forget(page)
            held.first += 1

    def free(self, request: Request) -> None:
        self.pool.release(self._held.pop(request).pages)

    def table(self, request: Request, start: int, stop: int) -> WindowTable:
        """Return the pages that the tokens from `start` to `stop` see."""
        held = self._held[request]
        first = self._first_seen(start)
        return first, held.pages[first - held.first : -(-stop // self._page_size) - held.first]

    def _first_seen(self, position: int) -> int:
        """Return the number of the first page that the token at a position sees."""
        return (position - self._window) // self._page_size if position > self._window else 0

    def _end(self, request: Request, computed: int) -> int:
        """Return the number of the first page that the request's next step cannot reach."""
        return -(-min(len(request.tokens), computed + self._step_tokens) // self._page_size)

    def _cached_pages(self, request: Request, stop: int) -> list[int]:
        numbers = range(self._first_seen(stop), stop // self._page_size)
        return [self.pool[request.page_key(number, self._page_size)] for number in numbers]

    def _worth_keeping(self, request: Request, cached: int) -> list[range]:
        margins = [(cached, 0), (request.num_shared_tokens, MARGIN_PAGES), (request.num_prompt_tokens, QUESTION_PAGES)]
        ends = [(position // self._page_size, margin) for position, margin in margins]
        return [range(self._first_seen((end - margin) * self._page_size), end) for end, margin in ends]
