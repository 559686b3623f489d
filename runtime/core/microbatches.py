"""Keep every stage of a pipeline busy, with a step for each, among which the running requests are divided.

A step is committed as it is queued, since each stage runs steps in order: whatever a later step reads is written by
then. So the chunks of a long prompt follow each other through the stages. A request that waits for its next token has
nothing pending, and is left out until that comes.
"""

from collections import deque
from collections.abc import Sequence

from precast.runtime.core.request import Chunk
from precast.runtime.core.scheduler import Scheduler
from precast.runtime.executor.interface import PipelinedExecutor, QueuedStep, Row


class Microbatches:
    """Runs a scheduler's steps with as many in flight as the executor has stages."""

    def __init__(self, scheduler: Scheduler, executor: PipelinedExecutor) -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._in_flight: deque[tuple[list[Chunk], QueuedStep]] = deque()

    def run(self) -> tuple[list[Chunk], Sequence[Row]]:
        """Fill the pipeline, and return the chunks and rows of its oldest step."""
        scheduler = self._scheduler
        depth = self._executor.num_stages
        while len(self._in_flight) < depth and (chunks := scheduler.schedule(microbatches=depth)):
            self._in_flight.append((chunks, self._executor.queue(scheduler.make_step(chunks))))
            scheduler.commit(chunks)
        chunks, step = self._in_flight.popleft()
        return chunks, step.wait()
