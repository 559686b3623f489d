"""The models of a server: find one by its name, and keep it loaded for as long as a request uses it."""

import asyncio
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from precast.runtime.api.errors import HttpError
from precast.runtime.engine_client import EngineOptions
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.lora.fit import require_fit
from precast.runtime.plan.folder import MANIFEST, Plan
from precast.runtime.plan.tasks import Task, require_task
from precast.runtime.server.adapters import ServedAdapters
from precast.runtime.server.gate import log
from precast.runtime.server.host import Host
from precast.runtime.server.metrics import Metrics
from precast.runtime.server.residency import Residency
from precast.runtime.server.versions import Model, Version, stamp_files

WATCH_SECONDS = 1


class NamedPlan(NamedTuple):
    """A plan's folder and the name that it is served under, which is by default its model's own."""

    path: str | os.PathLike[str]
    name: str | None = None


class Models:
    """Lives on the event loop. The first language model gets the options that suit only one: a draft and a template."""

    def __init__(self, plans: Sequence[NamedPlan], options: EngineOptions, host: Host) -> None:
        self._options = options
        self._is_one = len(plans) == 1
        self._host = host
        self._residency = Residency(host.memory)
        self._watcher: asyncio.Task[None] | None = None
        self._in_use: Counter[Version] = Counter()
        stamps = [stamp_files([Path(x.path, MANIFEST)]) for x in plans]
        opened = [Plan(x.path) for x in plans]
        self.names = [x.name or plan.name for x, plan in zip(plans, opened, strict=True)]
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise OptionError(f"Two models are named {twice[0]}. Name them with --served-model-name.")
        self._lead = next((x for x, y in zip(self.names, opened, strict=True) if y.manifest.task == "generate"), None)
        self.adapters = ServedAdapters(options.lora or {}, dict(zip(self.names, opened, strict=True)))
        self.metrics = Metrics(self.names, host.collectors)
        for name, plan in zip(self.names, opened, strict=True):
            host.declare(name, plan, self._options_for(name, plan))
        self._models = {
            name: Model(self._version(name, plan), stamp, partial(self._next_version, name))
            for name, plan, stamp in zip(self.names, opened, stamps, strict=True)
        }

    async def start(self) -> str | None:
        """Load one model, so that a wrong option is found at once, and describe it if it is the only one."""
        for name, model in self._models.items():
            if problem := _too_large(model.current):
                if self._is_one:
                    raise problem
                log.warning("%s", problem)
            elif name == (self._lead or self.names[0]):
                await self._residency.acquire(model.current)
                self._residency.release(model.current)
        if self._host.prepares_slowly:
            self._watcher = asyncio.create_task(self._watch())
        core = self.find(None).current.core
        return core.describe() if core and self._is_one else None

    def find(self, name: object, task: Task | None = None) -> Model:
        """Return the model that answers to a name, which may be an adapter's, or with no name the first for a task.

        An only model with no adapters answers to any name.
        """
        if (self._is_one and not self._options.lora) or name is None:
            return min(self._models.values(), key=lambda model: task not in (None, model.current.task))
        if isinstance(name, str) and name in self._models:
            return self._models[name]
        if base := self.adapters.find_base(name):
            return self._models[base]
        names = ", ".join([*self.names, *self.adapters.bases])
        raise HttpError(404, f"There is no model {str(name)[:100]!r}. This server has {names}.", "model_not_found")

    async def acquire(self, model: Model, task: Task | None) -> Version:
        """Return a model's newest version that loads, and keep it loaded until `release`."""
        if not self._watcher and (reading := model.refresh()):
            await asyncio.shield(reading)
        if task:  # before anything is unloaded for its sake
            require_task(model.name, model.current.task, task)
        self.check_health(model.current)  # a load would wait for ever behind a stalled step
        while True:
            version = model.current
            if problem := _too_large(version):
                raise problem
            try:
                await self._residency.acquire(version)
            except HttpError:
                raise
            except (PrecastError, OSError, MemoryError) as error:
                if model.current is version and not model.fall_back(error):
                    log.warning("%s could not be loaded: %s", model.name, error)
                    raise HttpError(503, f"{model.name} could not be loaded: {error}", "model_unavailable") from error
            else:
                model.fallback = None if model.current is version else model.fallback
                self._in_use[version] += 1
                return version

    def release(self, version: Version) -> None:
        """End one request's use of a version."""
        self._in_use -= Counter([version])
        self._residency.release(version)

    def check_health(self, only: Version | None = None) -> None:
        """Raise if a model's engine has failed, or `only` that one's, or if a step has stalled and so holds up all."""
        if only is None:
            self._host.check_health()
        for version in {*self._in_use, *(model.current for model in self._models.values())}:
            if core := version.core:
                named = "" if self._is_one else f"{version.name}: "
                if (failure := core.loop.failure) and only in (None, version) and version.core:
                    raise HttpError(503, f"{named}{failure}", "engine_error")
                if seconds := core.loop.stalled_seconds:
                    stalled = f"{named}The engine has finished no step for {seconds:.0f} seconds. Restart it."
                    raise HttpError(503, stalled, "stalled")

    def refuse(self, error: HttpError) -> None:
        """Fail the requests that wait for a model to load."""
        self._residency.refuse(error)

    def close(self) -> None:
        """Unload every model, once the event loop has ended."""
        self._residency.close()

    async def _watch(self) -> None:
        """Take up new plans apart from any request, so that none waits for that."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            for model in self._models.values():
                model.refresh()

    def _next_version(self, name: str, plan: Plan) -> Version:
        """Return the version for a plan that has replaced a model's, or raise if it could not be loaded."""
        for adapter in self.adapters.of(name).values():
            require_fit(adapter, plan)
        self._host.prepare(name, plan, self._options_for(name, plan))
        version = self._version(name, plan)
        if problem := _too_large(version):
            raise problem
        return version

    def _options_for(self, name: str, plan: Plan) -> EngineOptions:
        options = replace(self._options, lora=self.adapters.of(name))
        if not self._is_one and options.max_context:
            options = replace(options, max_context=min(options.max_context, plan.manifest.max_context))
        return options if name == self._lead else replace(options, draft=None, chat_template=None)

    def _version(self, name: str, plan: Plan) -> Version:
        options = self._options_for(name, plan)
        return Version(name, plan, options, self._host.place(name, plan, options), self.metrics.of(name))


def _too_large(version: Version) -> HttpError | None:
    cause = version.placement.too_large
    return HttpError(503, cause, "model_too_large") if cause else None
