"""Loading and unloading, with stand-ins for the models."""

import asyncio
import random
from concurrent.futures import Future

import pytest

from precast.runtime.server.budget import CPU, Budget, Demand
from precast.runtime.server.host import Placement
from precast.runtime.server.residency import Residency

BUDGET = 10


class Model:
    def __init__(self, world, nbytes, device="cpu", broken=False):
        self.world, self.nbytes, self.device, self.broken = world, nbytes, device, broken
        self.placement = Placement(device, nbytes, None)
        self.is_current, self.loaded, self.users = True, False, 0
        world.models.append(self)

    def load(self):
        assert not self.loaded
        if self.broken:
            raise OSError("damaged")
        self.loaded = True
        assert sum(x.nbytes for x in self.world.models if x.loaded and x.device == self.device) <= BUDGET

    def unload(self):
        self.world.unloaded_in_use |= self.users > 0
        self.loaded = False


class World:
    """Stands in for the loading thread too, so that a test says when each load or unload ends."""

    def __init__(self):
        self.models, self.moves, self.unloaded_in_use = [], [], False
        self.residency = Residency(lambda _: BUDGET)
        self.residency._thread = self

    def submit(self, work):
        self.moves.append((work, future := Future()))
        assert len(self.moves) == 1
        return future

    def finish_move(self):
        work, future = self.moves.pop()
        try:
            future.set_result(work())
        except OSError as error:
            future.set_exception(error)

    async def settle(self):
        for _ in range(30):
            await asyncio.sleep(0)
            if self.moves:
                self.finish_move()

    async def hold(self, model):
        """Use a model until cancelled."""
        await self.residency.acquire(model)
        model.users += 1
        try:
            assert model.loaded
            await asyncio.Event().wait()
        finally:
            model.users -= 1
            self.residency.release(model)

    async def start(self, model):
        task = asyncio.create_task(self.hold(model))
        await self.settle()
        return task

    async def use(self, model):
        (await self.start(model)).cancel()
        await self.settle()


@pytest.mark.parametrize("seed", range(40))
def test_the_budget_holds_nothing_in_use_is_unloaded_and_every_request_is_served(seed):
    async def play():
        rng, world, tasks = random.Random(seed), World(), []

        def new():
            return Model(world, rng.randint(1, BUDGET), rng.choice(["cpu", "cpu", "gpu"]), rng.random() < 0.1)

        current = [new() for _ in range(5)]
        for _ in range(300):
            action, place = rng.random(), rng.randrange(len(current))
            if action < 0.3:
                tasks.append((asyncio.create_task(world.hold(current[place])), current[place]))
            elif action < 0.5 and tasks:
                rng.choice(tasks[-12:])[0].cancel()
            elif action < 0.53:
                current[place].is_current = False
                current[place] = new()
            elif action < 0.8 and world.moves:
                world.finish_move()
            if rng.random() < 0.7:
                await asyncio.sleep(0)
        while waiting := [(task, model) for task, model in tasks if not task.done()]:
            await world.settle()
            served = [task for task, model in waiting if model.users or task.done()]
            assert served
            for task in served:
                task.cancel()
        await world.use(Model(world, 0))
        assert all(task.cancelled() or (model.broken and type(task.exception()) is OSError) for task, model in tasks)
        assert not world.unloaded_in_use and not any(x.loaded and not x.is_current for x in world.models)
        assert world.residency._users == {model: 0 for model in world.models if model.loaded}

    asyncio.run(play())


def test_the_least_recently_used_leaves_and_only_if_it_must():
    async def play():
        world = World()
        a, b, c, large = (Model(world, size) for size in (2, 4, 4, 8))
        for model in (a, b, c, b):
            await world.use(model)
        await world.use(Model(world, 4))
        assert [x.loaded for x in (a, b, c)] == [True, True, False]  # `a` is older, but would not have been enough
        busy = await world.start(a)
        await world.use(large)
        assert [x for x in world.models if x.loaded] == [a, large] and not busy.done()

    asyncio.run(play())


def test_a_model_that_is_never_idle_keeps_no_other_out_and_is_served_again_if_that_one_gives_up():
    async def play():
        world = World()
        busy, other = Model(world, 6), Model(world, 6)
        first, impatient, second = [await world.start(model) for model in (busy, other, busy)]
        assert (busy.users, other.users) == (1, 0)
        impatient.cancel()
        patient, third = [await world.start(model) for model in (other, busy)]
        assert (busy.users, other.users) == (2, 0)
        first.cancel(), second.cancel()
        await world.settle()
        assert (busy.users, other.users) == (0, 1) and not patient.done()
        world.residency.refuse(TimeoutError())
        with pytest.raises(TimeoutError):
            await third

    asyncio.run(play())


@pytest.mark.parametrize("seed", range(20))
def test_models_that_can_all_be_loaded_at_once_get_caches_that_let_them(seed):
    rng, budget = random.Random(seed), Budget(1)
    sizes = [[rng.randrange(250_000) for _ in range(3)] for _ in range(rng.randint(1, 6))]
    demands = [Demand(CPU, fixed, least, least + more * rng.choice([0, 1, 9])) for fixed, least, more in sizes]
    caches = [budget.cache_bytes(own, [x for x in demands if x is not own]) for own in demands]
    assert all(x.least_cache <= cache <= x.most_cache for x, cache in zip(demands, caches, strict=True))
    least = sum(x.fixed + x.least_cache for x in demands)
    assert sum(x.fixed for x in demands) + sum(caches) <= max(2**20, least)
