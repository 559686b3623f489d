"""Decide which tokens each step computes.

There are no phases. A request is a list of tokens and a count of those computed; a step has a budget of tokens.
A long prompt is one that takes several steps, a prefix hit is a count that starts above zero, and preemption
sets the count back. Draft tokens get only room that is free, and only for one step.
"""

import bisect
import itertools

from precast.runtime.core.kv_cache import CacheManager
from precast.runtime.core.request import Chunk, Request
from precast.runtime.executor.step import Segment, Step
from precast.runtime.plan.step_limits import StepLimits

TIER_DELAYS = {"priority": 0, "default": 1000, "flex": 4000}
"""A request ranks as if it had arrived this many steps later. Ranks never change, so nobody is overtaken for ever."""


class Scheduler:
    """Orders requests and finds them room. Every request that it is given must fit the cache alone."""

    def __init__(self, cache: CacheManager, limits: StepLimits) -> None:
        self.cache = cache
        self.limits = limits
        self.waiting: list[Request] = []  # both in order of rank
        self.running: list[Request] = []
        self.num_steps = 0
        self.num_preemptions = 0
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self._arrivals = itertools.count()

    def add(self, request: Request) -> None:
        """Queue a request."""
        request.rank = (self.num_steps + TIER_DELAYS[request.tier], next(self._arrivals))
        _insert(self.waiting, request)

    def remove(self, request: Request) -> None:
        """Forget a request that has finished or was cancelled."""
        if request in self.running:
            self.running.remove(request)
            self.cache.free(request)
        else:
            self.waiting.remove(request)

    def schedule(self, microbatches: int = 1) -> list[Chunk]:
        """Return the next step's chunks. There are none only if no request has a token to compute.

        With several `microbatches`, the step takes only its share of the running requests.
        """
        self._grow_running()
        self._admit_waiting()
        return self._share_budget()[: -(-len(self.running) // microbatches)]

    def make_step(self, chunks: list[Chunk]) -> Step:
        """Return what the executor needs to know of these chunks, which it must then run."""
        step = list(map(self.cache.begin_step, chunks))
        for number, chunk in enumerate(chunks):
            if describe := chunk.request.describe_sampling:
                step[number] = step[number]._replace(samplings=describe(chunk))
            if chunk.request.adapter:
                step[number] = step[number]._replace(adapter=chunk.request.adapter)
        return step

    def make_draft_step(self, chunks: list[Chunk]) -> Step:
        """Return the same for a draft model, which has no adapters and uses only the page tables of full attention."""
        table = self.cache.page_table
        return [
            Segment(x.start, x.tokens, table(x.request, x.stop), x.num_logits, x.request.needs_logits) for x in chunks
        ]

    def commit(self, chunks: list[Chunk]) -> None:
        """Record that a step has run."""
        self.num_steps += 1
        for chunk in chunks:
            self._record(chunk)

    def extend(self, chunk: Chunk, draft_tokens: list[int]) -> Chunk:
        """Return what to run in place of a request's last chunk, to verify draft tokens that have room."""
        count = len(draft_tokens)
        self.num_draft_tokens += count
        return Chunk(chunk.request, chunk.start, chunk.stop + count, chunk.num_logits + count, draft_tokens)

    def accept(self, request: Request) -> Chunk:
        """Record that the token just appended was the next draft token, so the last step has computed it."""
        self.num_accepted_tokens += 1
        chunk = Chunk(request, len(request.tokens) - 1, len(request.tokens), 1)
        self._record(chunk)
        return chunk

    def _record(self, chunk: Chunk) -> None:
        chunk.request.num_computed_tokens = chunk.stop
        chunk.request.next_logits_position += chunk.num_logits
        self.cache.publish(chunk.request, chunk.start, chunk.stop)

    def _grow_running(self) -> None:
        number = 0
        while number < len(self.running):
            if self.cache.can_allocate(request := self.running[number]):
                self.cache.allocate(request)
                number += 1
            else:
                self._preempt(self.running[-1])

    def _admit_waiting(self) -> None:
        """Admit in order of rank, and only when a request can start at once: by then its prefix may be cached."""
        while self.waiting and self._tokens_ahead_of(request := self.waiting[0]) < self.limits.max_tokens:
            cached = self.cache.find_longest_cache_hit(request)
            if len(self.running) < self.limits.max_sequences and self.cache.can_allocate(request, cached=cached):
                del self.waiting[0]
                self.cache.allocate(request, cached=cached)
                request.num_computed_tokens = cached
                if request.num_cached_tokens is None:
                    request.num_cached_tokens = cached
                _insert(self.running, request)
            elif (lower := self._outranked_by(request)) and self.cache.can_allocate(
                request, cached=cached, freeing=lower
            ):
                self._preempt(lower[-1])
            else:
                return

    def _share_budget(self) -> list[Chunk]:
        """Serve requests that need one token first, so that a long prompt never stalls a stream for over a step."""
        chunks = []
        tokens_left = self.limits.max_tokens
        logits_left = self.limits.max_logits
        for request in sorted(self.running, key=lambda request: request.num_pending_tokens > 1):
            start = request.num_computed_tokens
            stop = min(len(request.tokens), start + tokens_left, request.next_logits_position + logits_left)
            if stop > start:
                chunks.append(Chunk(request, start, stop, max(stop - request.next_logits_position, 0)))
                tokens_left -= stop - start
                logits_left -= chunks[-1].num_logits
        return chunks

    def _tokens_ahead_of(self, request: Request) -> int:
        return sum(other.num_pending_tokens for other in self.running if other.rank < request.rank)

    def _outranked_by(self, request: Request) -> list[Request]:
        """Return the running requests that are of a lower tier than this one, and rank after it."""
        delay = TIER_DELAYS[request.tier]
        return [other for other in self.running if other.rank > request.rank and TIER_DELAYS[other.tier] > delay]

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        request.num_computed_tokens = request.num_draft_computed_tokens = 0
        self.num_preemptions += 1
        _insert(self.waiting, request)


def _insert(queue: list[Request], request: Request) -> None:
    bisect.insort(queue, request, key=lambda other: other.rank)
