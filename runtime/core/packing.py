"""Decide which texts each step of an encoder computes.

An encoder's tokens all see each other, so a text is computed in one step and nothing is kept of it. Texts lie end to
end, with no padding. Callers take turns: a text ranks by the tokens ahead of it in its own call, so a lone query waits
for a step or two and not for the thousand texts that came before it.
"""

import bisect

from precast.runtime.core.kv_cache import CacheManager
from precast.runtime.core.request import Chunk, Request
from precast.runtime.core.scheduler import TIER_DELAYS, Scheduler
from precast.runtime.executor.step import Segment, Step
from precast.runtime.plan.step_limits import StepLimits


class PackingScheduler(Scheduler):
    """Fills each step with whole texts, up to `step_tokens`. A longer text has a step to itself."""

    def __init__(self, cache: CacheManager, limits: StepLimits, step_tokens: int) -> None:
        super().__init__(cache, limits)
        self._step_tokens = min(step_tokens, limits.max_tokens)
        self._clock = 0  # how many tokens a caller that has always been waiting has been given

    def add(self, request: Request) -> None:
        request.rank = (self._clock + request.num_tokens_ahead + self._delay(request), next(self._arrivals))
        bisect.insort(self.waiting, request, key=lambda other: other.rank)

    def remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)

    def schedule(self, microbatches: int = 1) -> list[Chunk]:
        """Take the first text that waits, and then those of the next that fit the room that is left."""
        room = self._step_tokens
        candidates = self.waiting[: self.limits.max_sequences]
        passed_over = []
        for request in candidates:
            if not self.running:
                self._clock = max(self._clock, request.rank[0] - self._delay(request))
            elif len(request.tokens) > room:
                passed_over.append(request)
                continue
            self.running.append(request)
            room -= len(request.tokens)
        self.waiting[: len(candidates)] = passed_over
        return [Chunk(request, 0, len(request.tokens), 1) for request in self.running]

    def make_step(self, chunks: list[Chunk]) -> Step:
        return [Segment(0, chunk.tokens, (), 1, token_types=chunk.request.token_types) for chunk in chunks]

    def commit(self, chunks: list[Chunk]) -> None:
        self.num_steps += 1

    def _delay(self, request: Request) -> int:
        return TIER_DELAYS[request.tier] * self._step_tokens
