"""The scheduler and the page pool against a stand-in model, whose pages record what was written to them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from precast.runtime.pages import PagePool
from precast.runtime.scheduler import TIER_DELAYS, Request, Scheduler

P = 4


class Simulation:
    def __init__(self, pages, budget=8, prefix_cache=True):
        self.scheduler = Scheduler(PagePool(pages), page_size=P, max_step_tokens=budget, prefix_cache=prefix_cache)
        self.slots, self.goals, self.finished = {}, {}, []

    def add(self, prompt, new_tokens, tier="default"):
        request = Request(list(prompt), len(prompt) - 1, tier)
        self.goals[request] = len(prompt) + new_tokens
        self.scheduler.add(request)
        return request

    def cancel(self, request):
        if self.goals.pop(request, None):
            self.scheduler.remove(request)

    def step(self):
        scheduler = self.scheduler
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(self.goals)
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= scheduler.max_step_tokens
        assert scheduler.pool.num_used == len({page for request in scheduler.running for page in request.pages})
        assert scheduler.pool.num_used + scheduler.pool.num_free == scheduler.pool.num_pages
        assert {r for r in scheduler.running if r.num_pending_tokens == 1} <= {chunk.request for chunk in chunks}
        for chunk in chunks:
            for i in range(chunk.start, chunk.stop):
                self.slots[chunk.request.pages[i // P], i % P] = chunk.request.tokens[: i + 1]
        for chunk in chunks:
            for i in range(chunk.stop):
                assert self.slots[chunk.request.pages[i // P], i % P] == chunk.request.tokens[: i + 1]
        scheduler.commit(chunks)
        for request in (chunk.request for chunk in chunks if chunk.num_wanted):
            assert request.num_pending_tokens == 0
            request.tokens.append(sum(request.tokens) % 2)
            if len(request.tokens) == self.goals[request]:
                self.finished.append(request)
                self.cancel(request)
        return chunks

    def drain(self):
        for _ in range(5000):
            if not self.step():
                break
        assert not self.goals and self.scheduler.pool.num_used == 0


prompts = st.tuples(st.integers(0, 3 * P), st.lists(st.integers(0, 1), min_size=1, max_size=P)).map(
    lambda x: [0] * x[0] + x[1]
)
actions = st.one_of(
    st.tuples(prompts, st.integers(1, 2 * P), st.sampled_from(list(TIER_DELAYS))), st.integers(0, 9), st.none()
)


@settings(max_examples=400)
@given(st.integers(6, 14), st.integers(1, 12), st.booleans(), st.lists(actions, min_size=10, max_size=60))
def test_every_request_finishes_and_only_ever_reads_its_own_history(pages, budget, prefix_cache, script):
    simulation = Simulation(pages, budget, prefix_cache)
    for action in script:
        if isinstance(action, tuple):
            simulation.add(*action)
        elif action is not None and action < len(simulation.goals):
            simulation.cancel(list(simulation.goals)[action])
        else:
            simulation.step()
    simulation.drain()


def test_a_long_prompt_shares_each_step_with_the_running_streams():
    simulation = Simulation(pages=100)
    stream = simulation.add([1], 50)
    simulation.step()
    long = simulation.add([0] * 70, 1, "priority")
    for _ in range(10):
        assert [(chunk.request, chunk.stop - chunk.start) for chunk in simulation.step()] == [(stream, 1), (long, 7)]


def test_tiers_order_admission():
    simulation = Simulation(pages=2)
    requests = [simulation.add([i] * 5, 2, tier) for i, tier in enumerate(["flex", "default", "priority"])]
    simulation.drain()
    assert simulation.finished == requests[::-1]


def test_a_higher_tier_takes_pages_from_the_lowest():
    simulation = Simulation(pages=4, budget=16)
    flex, default = simulation.add([1] * 5, 3, "flex"), simulation.add([2] * 5, 3)
    simulation.step()
    priority = simulation.add([3] * 5, 3, "priority")
    assert {chunk.request for chunk in simulation.step()} == {default, priority}
    assert simulation.scheduler.waiting == [flex]


def test_a_flood_of_priority_requests_starves_nobody():
    simulation = Simulation(pages=2)
    flex = simulation.add([1] * 5, 3, "flex")
    for _ in range(TIER_DELAYS["flex"] + 20):
        while len(simulation.goals) < 4:
            simulation.add([0] * 5, 3, "priority")
        simulation.step()
    assert flex in simulation.finished[100:]


def test_the_least_recently_used_prefix_is_evicted_first():
    simulation = Simulation(pages=3)
    hits = []
    for token in (1, 2, 1, 3, 1, 2):
        request = simulation.add([token] * (P + 1), 1)
        simulation.drain()
        hits.append(request.num_cached_tokens)
    assert hits == [0, 0, P, 0, P, 0]
