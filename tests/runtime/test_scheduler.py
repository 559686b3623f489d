"""The scheduler and the cache managers against a stand-in model, whose pages record what was written to them."""

import pickle
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in_caches import Caches, P

from precast.runtime.core.request import Request
from precast.runtime.core.scheduler import TIER_DELAYS, Scheduler
from precast.runtime.plan.step_limits import StepLimits

KINDS = {
    "window": {"windows": [5]},
    "recurrent": {"slots": 12},
    "both": {"windows": [3, 8], "slots": 12},
}


class Simulation:
    def __init__(self, pages, budget=8, prefix_cache=True, sequences=99, logits=99, **kinds):
        limits = StepLimits(budget, min(budget, sequences, logits), logits)
        self.caches = Caches(pages, limits, prefix_cache=prefix_cache, **kinds)
        self.scheduler = Scheduler(self.caches.manager, limits)
        self.goals, self.finished, self.scored = {}, [], {}
        self.num_computed = 0

    def add(self, prompt, new_tokens, tier="default", echo=False, owner=b""):
        request = Request(list(prompt), 0 if echo else len(prompt) - 1, tier, owner)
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
        assert cache.pools[0].num_used == len({page for r in scheduler.running for page in cache.page_table(r, 10**6)})
        self.caches.check_counts()
        assert {r for r in scheduler.running if r.num_pending_tokens == 1} <= {chunk.request for chunk in chunks}
        if step:
            self.caches.run(step, [chunk.request.tokens for chunk in chunks])
        for chunk, segment in zip(chunks, step, strict=True):
            self.num_computed += len(segment.tokens)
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
        assert not self.goals and self.scheduler.cache.usage == 0

    def ask(self, prompt, new_tokens=1, **options):
        """Run one request to its end."""
        request = self.add(prompt, new_tokens, **options)
        self.drain()
        return request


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


@pytest.mark.parametrize(("windows", "slots"), [([5], 0), ([0, 8], 0), ([], 3), ([], 7), ([3, 8], 5)])
def test_windows_and_recurrent_state_hold_each_request_s_history_through_hits_and_preemption(windows, slots):
    seen = []

    for random in map(Random, range(25)):
        kinds = {"windows": windows, "slots": slots, "spare_window_pages": random.choice([0, 3, 30])}
        sizes = random.randint(16, 30), random.randint(1, 20), random.random() < 0.8, random.randint(1, 6)
        simulation = Simulation(*sizes, **kinds)
        for _ in range(30):
            earlier = random.choice([[0] * 40, *(request.tokens for request in simulation.scored)])
            prompt = earlier[: random.randint(0, 40)] + random.choices([0, 1], k=random.randint(1, 2 * P))
            simulation.add(prompt, random.randint(1, 4 * P), random.choice(list(TIER_DELAYS)), random.random() < 0.1)
            for _ in range(random.randint(0, 12)):
                simulation.step()
            if random.random() < 0.2:
                simulation.cancel(random.choice(list(simulation.scored)))
        simulation.drain()
        seen.append(simulation.scheduler.num_preemptions and any(r.num_cached_tokens for r in simulation.scored))

    assert sum(map(bool, seen)) > 10


@pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("rewritten", ["nothing", "the reply's end", "the reply and the prompt's end"])
def test_a_chat_s_next_turn_computes_at_most_two_pages_again(kinds, rewritten):
    for prompt_tokens in range(40, 40 + P):
        for reply_tokens in (1, 3, *range(30, 30 + P)):
            simulation = Simulation(100, spare_window_pages=40, **kinds)
            history = [2] * prompt_tokens
            for turn in range(3):
                request = simulation.ask([*history, 3 + turn, *[9] * 2 * P], reply_tokens)
                assert turn == 0 or len(history) - request.num_cached_tokens <= 2 * P
                ends = {"nothing": None, "the reply's end": 1 - P}
                history = request.tokens[: ends.get(rewritten, request.num_prompt_tokens - P)]


@pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)
def test_state_is_kept_where_two_prompts_part_and_only_for_its_owner(kinds):
    simulation = Simulation(200, spare_window_pages=100, **kinds)
    hits = [simulation.ask([2] * 10 * P + [ending] * 30 * P).num_cached_tokens for ending in (3, 4, 5)]
    assert hits == [0, 0, 10 * P]
    assert simulation.ask([2] * 10 * P + [5] * 30 * P, owner=b"another").num_cached_tokens == 0


@pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("steps", [6, 30], ids=["in its prompt", "in its reply"])
def test_a_preempted_request_goes_on_from_near_where_it_was(kinds, steps):
    simulation = Simulation(100, sequences=1, spare_window_pages=40, **kinds)
    simulation.add([2] * 80, 40, "flex")
    for _ in range(steps):
        simulation.step()
    simulation.add([3], 1, "priority")
    simulation.drain()
    assert simulation.scheduler.num_preemptions == 1 and simulation.num_computed <= 120 + 2 * P


def test_the_least_recently_used_snapshot_is_evicted_first():
    simulation = Simulation(100, budget=16, slots=8)  # six keep snapshots, and each prompt leaves two
    hits = [simulation.ask([token] * (2 * P + 1)).num_cached_tokens for token in (1, 2, 3, 1, 4, 1, 2)]
    assert [bool(hit) for hit in hits] == [False, False, False, True, False, True, False]


def test_snapshots_take_a_bounded_number_of_slots_however_many_there_are():
    simulation = Simulation(1000, slots=1000)
    for token in range(100):
        simulation.ask([token] * 5 * P, 5 * P)
    assert 32 < len(simulation.caches.states) <= 1 + 32 + 4


def test_a_window_touches_no_more_pages_as_its_sequence_grows():
    simulation = Simulation(1000, windows=[40], spare_window_pages=1000, prefix_cache=False)
    simulation.ask([2] * 500, 200)
    assert len({page for page, _ in simulation.caches.keys[40]}) <= (40 + 8) // P + 2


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
