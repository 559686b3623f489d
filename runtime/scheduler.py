"""Decide which tokens each step computes.

There are no phases. A request is a list of tokens and a count of those computed; a step has a budget of tokens.
A long prompt is one that takes several steps, a prefix hit is a count that starts above zero, and preemption
sets the count back. Guesses at the next tokens get only pages that are free, and only for one step.
"""

import bisect
import itertools
from dataclasses import dataclass, field, replace

from precast.runtime.pages import PagePool, page_key

TIER_DELAYS = {"priority": 0, "default": 1000, "flex": 4000}
"""A request ranks as if it had arrived this many steps later. Ranks never change, so nobody is overtaken for ever."""


@dataclass(eq=False)
class Request:
    """One sequence. Its owner appends tokens; the scheduler keeps the rest."""

    tokens: list[int]
    next_wanted: int  # the first position whose logits are still needed
    tier: str = "default"
    owner: bytes = b""  # pages are shared only between requests with the same one
    needs_logits: bool = True  # or else only the best token, which a GPU can choose for it
    rank: tuple[int, int] = (0, 0)  # lower runs first and is preempted last
    num_computed_tokens: int = 0
    num_cached_tokens: int | None = None  # found in the prefix cache when first admitted
    num_draft_tokens: int = 0  # computed by a draft model, under the same page numbers
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)

    @property
    def num_pending_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    def followed_by(self, guesses: list[int]) -> "Request":
        """What an executor is shown, so that no guess ever enters the request's own tokens."""
        return replace(self, tokens=self.tokens + guesses) if guesses else self


@dataclass(frozen=True)
class Chunk:
    """Positions `start` to `stop` of a request, with logits wanted for the last `num_wanted` of them."""

    request: Request
    start: int
    stop: int
    num_wanted: int


class Scheduler:
    """Orders requests and gives them pages. Every request that it is given must fit the pool alone."""

    def __init__(self, pool: PagePool, *, page_size: int, max_step_tokens: int, prefix_cache: bool) -> None:
        self.pool, self.page_size = pool, page_size
        self.max_step_tokens, self.prefix_cache = max_step_tokens, prefix_cache
        self.waiting: list[Request] = []  # both in order of rank
        self.running: list[Request] = []
        self.num_steps = 0
        self.num_preemptions = 0
        self.num_guesses = self.num_right_guesses = 0
        self._arrivals = itertools.count()

    def add(self, request: Request) -> None:
        """Queue a request."""
        request.rank = (self.num_steps + TIER_DELAYS[request.tier], next(self._arrivals))
        _insert(self.waiting, request)

    def remove(self, request: Request) -> None:
        """Forget a request that has finished or was cancelled."""
        (self.running if request.pages else self.waiting).remove(request)
        self.pool.release(request.pages)
        request.pages = []

    def schedule(self) -> list[Chunk]:
        """The next step. It is empty only if there are no requests."""
        self._grow_running()
        self._admit_waiting()
        return self._share_budget()

    def commit(self, chunks: list[Chunk]) -> None:
        """Record that a step has run."""
        self.num_steps += 1
        for chunk in chunks:
            self._record(chunk)

    def reserve(self, request: Request, guesses: int) -> int:
        """Take pages for guesses past a running request's end, until `trim`. Returns how many have a place."""
        if (missing := self._pages_for(request, guesses) - len(request.pages)) > 0:
            request.pages += self.pool.allocate(min(missing, self.pool.num_free))
        return min(guesses, len(request.pages) * self.page_size - len(request.tokens))

    def extend(self, chunk: Chunk, guesses: list[int]) -> Chunk:
        """What to run in place of a request's last chunk, to check guesses that have a place."""
        if not (count := len(guesses)):
            return chunk
        self.num_guesses += count
        return Chunk(chunk.request.followed_by(guesses), chunk.start, chunk.stop + count, chunk.num_wanted + count)

    def confirm(self, request: Request) -> Chunk:
        """Record that the token just appended was the next guess, so the last step has computed it."""
        self.num_right_guesses += 1
        self._record(chunk := Chunk(request, len(request.tokens) - 1, len(request.tokens), 1))
        return chunk

    def trim(self, request: Request) -> None:
        """Give back the pages that only wrong guesses were in."""
        if len(request.pages) > (needed := self._pages_for(request)):
            self.pool.release(request.pages[needed:])
            del request.pages[needed:]

    def _record(self, chunk: Chunk) -> None:
        request = chunk.request
        request.num_computed_tokens = chunk.stop
        request.next_wanted += chunk.num_wanted
        if self.prefix_cache:
            for number in range(chunk.start // self.page_size, chunk.stop // self.page_size):
                self.pool.publish(request.pages[number], self._page_key(request, number))

    def _grow_running(self) -> None:
        for request in list(self.running):
            missing = self._pages_for(request) - len(request.pages)
            while request.pages and not self.pool.can_allocate(missing):
                self._preempt(self.running[-1])
            if request.pages and missing:
                request.pages += self.pool.allocate(missing)

    def _admit_waiting(self) -> None:
        """In order of rank, and only when a request can start at once: by then its prefix may be cached."""
        while self.waiting and self._tokens_ahead_of(request := self.waiting[0]) < self.max_step_tokens:
            cached = self._cached_pages(request)
            missing = self._pages_for(request) - len(cached)
            if len(self.running) < self.max_step_tokens and self.pool.can_allocate(missing, cached):
                del self.waiting[0]
                request.pages = self.pool.allocate(missing, cached)
                request.num_computed_tokens = len(cached) * self.page_size
                if request.num_cached_tokens is None:
                    request.num_cached_tokens = request.num_computed_tokens
                _insert(self.running, request)
            elif victim := self._outranked_by(request, missing):
                self._preempt(victim)
            else:
                return

    def _share_budget(self) -> list[Chunk]:
        """Requests that need one token go first, so that a long prompt never stalls a stream for more than a step."""
        chunks, budget = [], self.max_step_tokens
        for request in sorted(self.running, key=lambda request: request.num_pending_tokens > 1):
            if count := min(request.num_pending_tokens, budget):
                start, stop = request.num_computed_tokens, request.num_computed_tokens + count
                chunks.append(Chunk(request, start, stop, max(stop - request.next_wanted, 0)))
                budget -= count
        return chunks

    def _tokens_ahead_of(self, request: Request) -> int:
        return sum(other.num_pending_tokens for other in self.running if other.rank < request.rank)

    def _outranked_by(self, request: Request, missing: int) -> Request | None:
        """The last running request, if it is of a lower tier and those like it hold enough pages to matter."""
        delay = TIER_DELAYS[request.tier]
        lower = [other for other in self.running if other.rank > request.rank and TIER_DELAYS[other.tier] > delay]
        return lower[-1] if lower and self.pool.num_free + sum(len(r.pages) for r in lower) >= missing else None

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        request.num_computed_tokens = request.num_draft_tokens = 0
        self.num_preemptions += 1
        _insert(self.waiting, request)

    def _pages_for(self, request: Request, guesses: int = 0) -> int:
        return -(-(len(request.tokens) + guesses) // self.page_size)

    def _cached_pages(self, request: Request) -> list[int]:
        pages = []
        for number in range(request.next_wanted // self.page_size if self.prefix_cache else 0):
            if (page := self.pool.find(self._page_key(request, number))) is None:
                break
            pages.append(page)
        return pages

    def _page_key(self, request: Request, number: int) -> bytes:
        keys = request.page_keys
        while len(keys) <= number:
            start = len(keys) * self.page_size
            keys.append(page_key(keys[-1] if keys else request.owner, request.tokens[start : start + self.page_size]))
        return keys[number]


def _insert(queue: list[Request], request: Request) -> None:
    bisect.insort(queue, request, key=lambda other: other.rank)
