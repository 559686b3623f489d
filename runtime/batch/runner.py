"""Run jobs together, and hand over each outcome as soon as it is known."""

import queue
import time
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass

from precast.runtime.api.body import Json
from precast.runtime.batch.prompt_file import Job
from precast.runtime.batch.tasks import Task, describe_failure, prepare_task
from precast.runtime.core.generation import Event, Generation, is_last
from precast.runtime.errors import EngineError, OptionError, PrecastError
from precast.runtime.prompter import Prompter
from precast.runtime.results import Piece

MAX_SEQUENCES_IN_FLIGHT = 1024  # bounds memory, and is several full steps' worth
PREPARE_SECONDS = 0.25  # the longest that finished jobs wait while others are prepared

Outcome = tuple[Job, Json]
"""A job with the fields of its record. If it failed, they have an `error`."""


@dataclass
class _Running:
    job: Job
    task: Task
    pieces: dict[Generation, list[Piece]]
    error: PrecastError | None = None


class Runner:
    """Keeps the engine supplied: each job that finishes makes room for another, whatever the earlier ones do."""

    def __init__(self, prompter: Prompter) -> None:
        self.stopped = False
        self._prompter = prompter
        self._running: dict[Generation, _Running] = {}
        self._finished: queue.SimpleQueue[tuple[Generation, Event] | None] = queue.SimpleQueue()

    def stop(self) -> None:
        """Have `run` yield what is finished and then end. A signal handler may call this."""
        self.stopped = True
        self._finished.put(None)

    def run(self, jobs: Iterable[Job]) -> Generator[Outcome, None, None]:
        """Yield outcomes in the order that they finish."""
        waiting = deque(jobs)
        try:
            while (waiting or self._running) and not self.stopped:
                yield from self._submit(waiting)
                is_supplied = not waiting or len(self._running) >= MAX_SEQUENCES_IN_FLIGHT
                yield from self._collect(wait=is_supplied and bool(self._running))
        except EngineError:
            yield from self._collect(wait=False)
            raise
        finally:
            self._prompter.core.loop.cancel(list(self._running))
        yield from self._collect(wait=False)

    def _submit(self, waiting: deque[Job]) -> Generator[Outcome, None, None]:
        """Start as many jobs as there is room and time for, and yield those that cannot run."""
        generations: list[Generation] = []
        deadline = time.monotonic() + PREPARE_SECONDS
        while waiting and len(self._running) < MAX_SEQUENCES_IN_FLIGHT and not self.stopped:
            job = waiting.popleft()
            if isinstance(task := self._prepare(job), PrecastError):
                yield job, describe_failure(job, task)
            elif not task.generations:
                yield job, task.answer([])
            else:
                running = _Running(job, task, {generation: [] for generation in task.generations})
                self._running |= dict.fromkeys(task.generations, running)
                generations += task.generations
            if time.monotonic() > deadline:
                break
        if generations:
            self._prompter.core.loop.submit(generations, self._listen)

    def _prepare(self, job: Job) -> Task | PrecastError:
        try:
            return prepare_task(self._prompter, job)
        except EngineError:
            raise
        except PrecastError as error:
            return error
        except Exception as error:  # whatever one line holds, the others still run
            return OptionError(f"This prompt could not be prepared ({error!r}). Check its fields.")

    def _listen(self, generation: Generation, event: Event) -> None:
        if isinstance(event, Piece):
            self._running[generation].pieces[generation].append(event)
        if is_last(event):  # waking the caller for every token would take a core from the kernels
            self._finished.put((generation, event))

    def _collect(self, *, wait: bool) -> Generator[Outcome, None, None]:
        for _ in range(max(self._finished.qsize(), wait)):
            if finished := self._finished.get():
                generation, event = finished
                running = self._running.pop(generation)
                if isinstance(event, PrecastError):
                    running.error = event
                if any(other in self._running for other in running.pieces):
                    continue
                yield running.job, _answer(running)


def _answer(running: _Running) -> Json:
    if running.error:
        return describe_failure(running.job, running.error)
    try:
        return running.task.answer(list(running.pieces.values()))
    except Exception as error:  # whatever one reply holds, the others are still written
        return describe_failure(running.job, EngineError(f"The reply could not be read ({error!r})."))
