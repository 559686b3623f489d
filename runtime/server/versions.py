"""One served model, as the plan in its folder is replaced by newer builds."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from precast.runtime.engine_client import EngineClient, EngineOptions
from precast.runtime.errors import PrecastError
from precast.runtime.plan.folder import MANIFEST, Plan, open_verified
from precast.runtime.plan.tasks import Task
from precast.runtime.server.gate import log
from precast.runtime.server.host import Placement
from precast.runtime.server.metrics import ModelMetrics
from precast.runtime.system.memory import trim_heap

Stamp = list[tuple[int, int, int] | None]


@dataclass(eq=False)
class Version:
    """One build of a model's plan. A request keeps the one that it began with, so no reply mixes two."""

    name: str
    plan: Plan
    options: EngineOptions
    placement: Placement
    metrics: ModelMetrics
    core: EngineClient | None = None  # while it is loaded
    is_current: bool = True

    @property
    def task(self) -> Task:
        return self.plan.manifest.task

    @property
    def max_context(self) -> int:
        return self.options.max_context or self.plan.manifest.max_context

    def load(self) -> None:
        self.core = core = self.placement.start(self.plan)
        self.metrics.follow(core.loop)
        log.info("Loaded %s (%s)", self.name, core.describe())
        if self.task == "generate":
            threading.Thread(target=_warm_up, args=(core,), name="precast-warm-up", daemon=True).start()

    def unload(self) -> None:
        if core := self.core:
            self.core = None
            core.close()
            self.metrics.unfollow(core.loop)
            del core
            trim_heap()  # a tokenizer is tens of MiB of small blocks
            log.info("Unloaded %s", self.name)


class Model:
    """Has the plan that its folder last held whole. `stamp` is that of the manifest, from before it was read."""

    def __init__(self, first: Version, stamp: Stamp, make_version: Callable[[Plan], Version]) -> None:
        self.name = first.name
        self.current = first
        self.fallback: Version | None = None  # the version before, until `current` has been seen to load
        self._folder = first.plan.path
        self._make_version = make_version
        self._watched = [self._folder / MANIFEST]
        self._stamp = stamp
        self._reading = asyncio.Lock()
        self._next_reading: asyncio.Task[None] | None = None  # that has not looked at the folder yet

    def refresh(self) -> "asyncio.Task[None] | None":
        """If the folder has changed, return a task that takes up its plan, unless that is unusable or half copied."""
        if stamp_files(self._watched) == self._stamp:
            return None
        if not self._next_reading:
            self._next_reading = asyncio.create_task(self._read_in_turn())
        return self._next_reading

    def fall_back(self, error: Exception) -> bool:
        """Go back to the version before the current one, which did not load. Return whether there is one."""
        if not self.fallback:
            return False
        log.warning("%s keeps its earlier plan: %s", self.name, error)
        self._make_current(self.fallback, None)
        return True

    async def _read_in_turn(self) -> None:
        async with self._reading:
            self._next_reading = None
            if stamp_files(self._watched) != self._stamp:
                await self._read_again()

    async def _read_again(self) -> None:
        files = [self._folder / MANIFEST, *_tree(self._folder)]
        stamp = stamp_files(files)
        try:
            version = await asyncio.to_thread(lambda: self._make_version(open_verified(self._folder)))
        except (PrecastError, OSError) as error:
            if len(self._watched) == 1:
                log.warning("%s keeps its earlier plan: %s", self.name, error)
            self._watched = files  # a change to any of them may be the repair
            self._stamp = stamp
            return
        self._watched = files[:1]
        self._stamp = stamp[:1]
        if version.plan.manifest == self.current.plan.manifest:
            self.current.plan = version.plan
        else:
            self._make_current(version, self.fallback or self.current)

    def _make_current(self, version: Version, fallback: Version | None) -> None:
        self.current.is_current = False
        version.is_current = True
        self.current = version
        self.fallback = fallback


def _warm_up(core: EngineClient) -> None:
    """Learn the reply format and index the vocabulary, so that the first request with tools waits for neither."""
    with contextlib.suppress(PrecastError):  # a request that needs them is told what is wrong
        core.chat.grammars  # noqa: B018


def _tree(folder: Path) -> list[Path]:
    """Return a folder and all that is in it."""
    return [folder, *(Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)]


def stamp_files(paths: Iterable[Path]) -> Stamp:
    """Return a value that changes when any of these files is written or replaced."""
    stamps: Stamp = []
    for path in paths:
        try:
            status = path.stat()
            stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
        except OSError:
            stamps.append(None)
    return stamps
