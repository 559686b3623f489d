"""The scheduler and the page pool against a stand-in model, whose pages record what was written to them."""

import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from precast.runtime.core.kv_cache import FullAttentionManager
from precast.runtime.core.request import Request
from precast.runtime.core.scheduler import TIER_DELAYS, Scheduler
from precast.runtime.plan.step_limits import StepLimits

P = 4


class Simulation:
    def __init__(self, pages, budget=8, prefix_cache=True, sequences=99, logits=99):
        limits = StepLimits(budget, min(budget, sequences, logits), logits)
        self.scheduler = Scheduler(FullAttentionManager(pages, page_size=P, prefix_cache=prefix_cache), limits)
        self.slots, self.goals, self.finished, self.scored = {}, {}, [], {}

    def add(self, prompt, new_tokens, tier="default", echo=False):
        request = Request(list(prompt), 0 if echo else len(prompt) - 1, tier)
        self.goals[request], self.scored[request] = len(prompt) + new_tokens, request.next_logits_position
        self.scheduler.add(request)
        return request

    def cancel(self, request):
        if self.goals.pop(request, None):
            self.scheduler.remove(request)

    def step(self):
        scheduler = self.scheduler
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(self.goals)
        step, limits, cache = pickle.loads(pickle.dumps(scheduler.make_step(chunks))), scheduler.limits, scheduler.cache
        assert sum(len(segment.tokens) for segment in step) <= limits.max_tokens
        assert len(step) <= limits.max_sequences and sum(segment.num_logits for segment in step) <= limits.max_logits
        assert cache.pool.num_used == len({page for r in scheduler.running for page in cache.page_table(r, 10**6)})
        assert cache.pool.num_used + cache.pool.num_free == cache.pool.num_pages
        assert {r for r in scheduler.running if r.num_pending_tokens == 1} <= {chunk.request for chunk in chunks}
        for chunk, segment in zip(chunks, step, strict=True):
            for i, token in enumerate(segment.tokens, segment.start):
                self.slots[segment.page_table[i // P], i % P] = [*chunk.request.tokens[:i], token]
        for chunk, segment in zip(chunks, step, strict=True):
            for i in range(segment.stop):
                assert self.slots[segment.page_table[i // P], i % P] == chunk.request.tokens[: i + 1]
            if segment.num_logits:  # each position's logits come once, in order
                assert self.scored[chunk.request] == segment.stop - segment.num_logits
                self.scored[chunk.request] = segment.stop
        scheduler.commit(chunks)
        for request in (chunk.request for chunk in chunks if self.scored[chunk.request] == len(chunk.request.tokens)):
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
        assert not self.goals and self.scheduler.cache.pool.num_used == 0


prompts = st.tuples(st.integers(0, 3 * P), st.lists(st.integers(0, 1), min_size=1, max_size=P)).map(
    lambda x: [0] * x[0] + x[1]
)
actions = st.one_of(
    st.tuples(prompts, st.integers(1, 2 * P), st.sampled_from(list(TIER_DELAYS)), st.booleans()),
    st.integers(0, 9),
    st.none(),
)
limit = st.integers(1, 12)


@settings(max_examples=400)
@given(st.integers(6, 14), limit, limit, limit, st.booleans(), st.lists(actions, min_size=10, max_size=60))
def test_every_request_finishes_and_only_ever_reads_its_own_history(
    pages, budget, sequences, logits, prefix_cache, script
):
    simulation = Simulation(pages, budget, prefix_cache, sequences, logits)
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
