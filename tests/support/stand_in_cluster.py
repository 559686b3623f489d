"""Real workers under a real fleet, on threads in place of Ray. All that passes between them is pickled."""

import asyncio
import itertools
import pickle
import threading
from contextlib import suppress
from dataclasses import replace

from serving import wait_until

from precast.runtime.cluster.fleet import Fleet
from precast.runtime.cluster.shipping import Offer
from precast.runtime.cluster.worker import Worker
from precast.runtime.server.budget import Budget
from precast.runtime.server.host import LocalHost


class Replica:
    """Answers until it is killed, and is silent while it is cut off. `calls` has what it was asked."""

    def __init__(self, name, kv_cache_tokens=None, memory_mib=None):
        self.name, self.calls, self.is_killed, self.is_cut_off = name, [], False, False
        self.before = {}  # what to do first, by method
        self._host = LocalHost(Budget(memory_mib))
        self.worker = Worker(self._host, name, 1)
        if kv_cache_tokens:  # as on a node with less memory
            place = self._host.place
            self._host.place = lambda *x: place(*x[:2], replace(x[2], kv_cache_tokens=kv_cache_tokens))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def __call__(self, method, *arguments):
        self.calls.append((method, *arguments))
        await self._reach()
        self.before.get(method, lambda: None)()
        work = getattr(self.worker, method)(*pickle.loads(pickle.dumps(arguments)))
        try:
            result = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        except Exception as error:
            raise pickle.loads(pickle.dumps(error)) from None
        await self._reach()
        return pickle.loads(pickle.dumps(result))

    def kill(self):
        self.is_killed = True
        for engine in self.engines:
            engine.close()

    def ask(self, method):
        return asyncio.run_coroutine_threadsafe(getattr(self.worker, method)(), self._loop).result()

    def count(self, method):
        return sum(call[0] == method for call in self.calls[:])

    @property
    def engines(self):
        return [model.engine for model in list(self.worker._models.values()) if model.engine]

    def close(self):
        async def cancel_all():
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*(task for task in tasks if task.cancel()), return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self.worker._residency.close()
        self._host.close()
        with suppress(RuntimeError):
            self._loop.close()

    async def _reach(self):
        while self.is_cut_off:
            await asyncio.sleep(0.01)
        if self.is_killed:
            raise ConnectionError("it was killed")


class Cluster:
    def __init__(self, count):
        self.replicas = []
        self._names = itertools.count()
        for _ in range(count):
            self.add()
        self.fleet = Fleet(self.discover)
        self.fleet.wait_for_replicas(count)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.fleet.close()
        for replica in self.replicas:
            replica.close()

    def add(self, **options):
        self.replicas.append(replica := Replica(f"replica-{next(self._names)}", **options))
        return replica

    def busiest(self):
        name = max(list(self.fleet._links.values()), key=lambda link: len(link.flights)).name
        return next(replica for replica in self.replicas if replica.name == name)

    def wait_until_loaded(self, replica):
        wait_until(lambda: (link := self.fleet._links.get(replica.name)) and link.loaded)

    async def discover(self, known):
        return {x.name: x for x in self.replicas[:] if not (x.is_killed or x.name in known)}


def without_shared_disk(patch):
    """Have replicas look for a plan where it is not."""
    real = Offer.of
    patch.setattr(Offer, "of", lambda plan: replace(real(plan), path=plan.path / "elsewhere"))
