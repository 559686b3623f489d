"""Queue each step on the device before the last one's tokens are read, so that it never waits for the host.

A token that the device has yet to choose is known by its row, and the device fills it in. If that token then ends its
reply, the step that follows it is wasted: the request is dropped as if it were cancelled. Its pages and slots can be
given out at once, since the device runs steps in order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from precast.runtime.core.generation import Generation
from precast.runtime.core.request import Chunk, Request
from precast.runtime.core.scheduler import Scheduler
from precast.runtime.executor.interface import QueuedStep, QueueingExecutor, Row
from precast.runtime.executor.step import token_of_row


class _Queued(NamedTuple):
    chunks: list[Chunk]
    step: QueuedStep


class Overlap:
    """Runs a scheduler's steps one ahead. `find` returns a request's generation, or None once it has been dropped."""

    def __init__(
        self, scheduler: Scheduler, executor: QueueingExecutor, find: Callable[[Request], Generation | None]
    ) -> None:
        self.num_overlapped_steps = 0
        self._scheduler = scheduler
        self._executor = executor
        self._find = find
        self._ahead: _Queued | None = None

    def run(self) -> tuple[list[Chunk], Sequence[Row]]:
        """Return the next step's chunks and rows, having queued the step after it where that is possible."""
        current = self._ahead or self._queue()
        assert current, "there is a step for as long as there are requests"
        # Only now are all of its tokens known, which name the pages that it fills.
        self._scheduler.commit([chunk for chunk in current.chunks if self._find(chunk.request)])
        self._ahead = self._queue_after(current)
        self.num_overlapped_steps += self._ahead is not None
        return current.chunks, current.step.wait()

    def _queue(self) -> _Queued | None:
        chunks = self._scheduler.schedule()
        return _Queued(chunks, self._executor.queue(self._scheduler.make_step(chunks))) if chunks else None

    def _queue_after(self, current: _Queued) -> _Queued | None:
        """Queue the following step, unless the host must first see the tokens of this one."""
        if not current.step.is_sampled:
            return None
        going_on = {}
        num_rows = 0
        for request, _, _, num_logits, _ in current.chunks:
            num_rows += num_logits
            if num_logits and (generation := self._find(request)) and generation.num_tokens_left > 1:
                if generation.has_grammar:  # its next mask depends on the token
                    return None
                going_on[request] = token_of_row(num_rows - 1)
        for request, token in going_on.items():
            request.tokens.append(token)
        following = self._queue()
        for request in going_on:
            request.tokens.pop()
        return following
