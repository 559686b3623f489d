"""Decide which models are in memory: each is loaded when it is needed, and the least recently used make room.

Loads start in the order that they were asked for. One that needs the room of a busy model waits for that model's open
requests, and its later ones wait behind the load. So nothing is unloaded while in use, and nobody waits for ever.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

from precast.runtime.server.host import Placement


class Resident(Protocol):
    """Something that takes its placement's memory while it is loaded, which must be within the budget."""

    @property
    def placement(self) -> Placement: ...

    @property
    def is_current(self) -> bool:
        """Whether new requests may ask for it. If not, it is unloaded as soon as it is idle."""

    def load(self) -> None:
        """Take the memory, or raise and hold none."""

    def unload(self) -> None:
        """Give back any memory that is held."""


class Residency:
    """Lives on the event loop. Loading and unloading run on a thread, one at a time."""

    def __init__(self, budget: Callable[[str], int]) -> None:
        self._budget = budget
        self._users: dict[Resident, int] = {}  # of what is loaded, least recently used first
        self._waiting: dict[Resident, list[asyncio.Future[None]]] = {}  # in order of arrival
        self._moving: Resident | None = None
        self._refusal: Exception | None = None
        self._thread = ThreadPoolExecutor(1, "precast-loader")

    async def acquire(self, model: Resident) -> None:
        """Wait until a model is loaded, and keep it so until `release`. Raise what loading it raises."""
        if self._refusal:
            raise self._refusal
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(model, []).append(granted)
        self._advance()
        try:
            await granted
        except asyncio.CancelledError:
            if granted.cancelled() or granted.exception():
                self._advance()
            else:
                self.release(model)
            raise

    def release(self, model: Resident) -> None:
        """End one use of a model."""
        self._users[model] -= 1
        if not self._users[model]:
            self._users[model] = self._users.pop(model)
        self._advance()

    def sweep(self) -> None:
        """Unload what is idle and no longer current."""
        self._advance()

    def refuse(self, error: Exception) -> None:
        """Raise this in all who wait, and in any who come later."""
        self._refusal = error
        for model in list(self._waiting):
            self._answer(model, error)

    def close(self) -> None:
        """Unload everything, once the event loop has ended."""
        self._thread.shutdown()
        for model in {*self._users, *filter(None, [self._moving])}:
            model.unload()

    def _advance(self) -> None:
        live = {model: [x for x in futures if not x.done()] for model, futures in self._waiting.items()}
        self._waiting = {model: futures for model, futures in live.items() if futures}
        wanted = next((model for model in self._waiting if model not in self._users), None)
        leaving = self._room_for(wanted) if wanted else []
        for model in [model for model in self._waiting if model in self._users and model not in leaving]:
            self._answer(model)
        if self._moving or self._refusal:
            return
        replaced = [model for model in self._users if not model.is_current]
        if idle := next((model for model in replaced + leaving if not self._users[model]), None):
            del self._users[idle]
            self._move(idle, loading=False)
        elif wanted and not leaving:
            self._move(wanted, loading=True)

    def _room_for(self, wanted: Resident) -> list[Resident]:
        """Return the models that must leave first: idle ones if they are enough, and none that need not."""
        device = wanted.placement.device
        beside = [model for model in self._users if model.placement.device == device]
        excess = sum(model.placement.nbytes for model in (wanted, *beside)) - self._budget(device)
        leaving = []
        for model in sorted(beside, key=lambda model: (self._users[model] > 0, model.is_current)):
            if excess > 0:
                leaving.append(model)
                excess -= model.placement.nbytes
        for model in leaving[::-1]:
            if excess + model.placement.nbytes <= 0:
                leaving.remove(model)
                excess += model.placement.nbytes
        return leaving

    def _move(self, model: Resident, *, loading: bool) -> None:
        self._moving = model
        work = asyncio.wrap_future(self._thread.submit(model.load if loading else model.unload))
        work.add_done_callback(partial(self._moved, model, loading))

    def _moved(self, model: Resident, loading: bool, work: "asyncio.Future[None]") -> None:
        self._moving = None
        if error := work.exception():
            self._answer(model, error)
        elif loading:
            self._users[model] = 0
            self._answer(model)  # before the next load can ask for its room
        self._advance()

    def _answer(self, model: Resident, error: BaseException | None = None) -> None:
        for future in self._waiting.pop(model, ()):
            if future.done():
                continue
            if error:
                future.set_exception(error)
            else:
                self._users[model] = self._users.pop(model) + 1
                future.set_result(None)
