"""The loop, the scheduler and the speculator against stand-in models, whose steps take made-up time."""

import random
import threading
import zlib
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in_caches import Caches, P

from precast.runtime import EngineError, Piece, SamplingParams
from precast.runtime.core.generation import Generation
from precast.runtime.core.loop import StepLoop
from precast.runtime.core.scheduler import TIER_DELAYS, Scheduler
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.speculation.acceptance import AcceptanceRates, DraftKind
from precast.runtime.speculation.draft import DraftModel
from precast.runtime.speculation.ngram import NgramLookup
from precast.runtime.speculation.speculator import Speculator
from precast.runtime.text.tokenizer import Tokenizer

VOCABULARY = 256
TOKENIZER = Tokenizer(tiny.tokenizer_files())


def chance(history, salt=0):
    return random.Random(zlib.crc32(bytes(history), salt)).random()


def two_tokens(history):
    return int(chance(history) < 0.3)


def unpredictable(history):
    return int(chance(history) * VOCABULARY)


def copying(history):
    return history[-40]


def erring(rule, share):
    return lambda history: rule(history) ^ (chance(history, 1) < share)


def roofline(tokens):
    """Memory is the limit up to five tokens, and arithmetic from there."""
    return max(1 + 0.02 * tokens, 0.2 * tokens)


class Model:
    """It sees a history only through its pages, as kernels do."""

    def __init__(self, simulation, rule, cost, vocabulary=VOCABULARY, context=10**6, slots=0):
        self.simulation, self.rule, self.cost = simulation, rule, cost
        self.vocabulary, self.context, self.slots, self.computed = vocabulary, context, {}, 0
        self.cache_size, self.states = SimpleNamespace(slots=slots), {0: b""}

    def run(self, step):
        rows, size = [], sum(len(segment.tokens) for segment in step)
        assert 0 < size <= self.simulation.scheduler.limits.max_tokens
        self.simulation.now += self.cost(size)
        self.computed += size
        histories = [bytes([*chunk.request.tokens, *chunk.draft_tokens]) for chunk in self.simulation.scheduler.chunks]
        if self.simulation.thorough and self is not self.simulation.draft:
            self.simulation.caches.run(step, histories)
        for segment, tokens in zip(step, histories, strict=True):
            assert segment.stop <= self.context and max(tokens[: segment.stop]) < self.vocabulary
            if self.cache_size.slots:
                assert self.states[segment.state_read] == tokens[: segment.start]
                assert 1 <= segment.state_writes[segment.stop] <= self.cache_size.slots
                self.states[segment.state_writes[segment.stop]] = tokens[: segment.stop]
            for i, token in enumerate(segment.tokens, segment.start):
                self.slots[segment.page_table[i // P], i % P] = tokens[:i] + bytes([token])
        for segment, tokens in zip(step, histories, strict=True):
            pages = segment.page_table
            for i in range(segment.stop) if self.simulation.thorough else ():
                assert self.slots[pages[i // P], i % P] == tokens[: i + 1]
            for i in range(segment.stop - segment.num_logits, segment.stop):
                rows.append(row := np.zeros(self.vocabulary, np.float32))
                row[self.rule(self.slots[pages[i // P], i % P]) % self.vocabulary] = 20
        return rows

    def close(self):
        pass


class WatchedScheduler(Scheduler):
    def make_step(self, chunks):
        self.chunks = chunks
        return super().make_step(chunks)

    def make_draft_step(self, chunks):
        self.chunks = chunks
        return super().make_draft_step(chunks)


class Simulation:
    """The loop's own thread is parked throughout, while the test runs its steps."""

    def __init__(self, rule, *, ngram=False, draft=None, cost=roofline, pages=4000, budget=256, **options):
        self.now, self.thorough, self.rule, self.asked, self.replies = 0.0, pages < 100, rule, {}, {}
        cache, size = options.pop("prefix_cache", True), options.pop("draft_size", 0.1)
        limits = StepLimits(budget, budget, budget)
        self.caches = Caches(pages, limits, prefix_cache=cache, **options.pop("kinds", {}))
        self.scheduler = WatchedScheduler(self.caches.manager, limits)
        self.draft = draft and Model(self, draft, lambda tokens: size * cost(tokens), **options)
        if draft:
            manifest = SimpleNamespace(page_size=P, max_context=self.draft.context, vocab_size=self.draft.vocabulary)
            draft = DraftModel(
                self.draft, manifest, limits, self.scheduler, model_vocab_size=VOCABULARY, relative_size=min(size, 0.5)
            )
        speculator = Speculator(self.scheduler, ngram=ngram, draft=draft, clock=lambda: self.now)
        self.loop = StepLoop(self.scheduler, Model(self, rule, cost), speculator if ngram or draft else None)
        parked, self._resume = threading.Event(), threading.Event()
        self.loop._commands.put(lambda: parked.set() or self._resume.wait())
        parked.wait()

    def close(self):
        self.loop._fail(EngineError("closed"))
        self._resume.set()

    def add(self, prompt, new_tokens, tier="default"):
        params = SamplingParams(temperature=0, ignore_eos=True)
        generation = Generation(list(prompt), params, TOKENIZER, max_tokens=new_tokens, tier=tier)
        self.asked[generation], self.replies[generation] = (prompt, new_tokens), []
        self.loop._add(
            [generation],
            lambda _, event: self.replies[generation].extend(event.token_ids) if isinstance(event, Piece) else None,
        )

    def cancel(self, number):
        for generation in list(self.asked)[number : number + 1]:
            del self.asked[generation]
            self.loop._drop([generation])

    def step(self):
        if self.loop._active:
            self.loop._step()
        cache, pool = self.scheduler.cache, self.scheduler.cache.pools[0]
        tables = {request: cache.page_table(request, 10**6) for request in self.scheduler.running}
        assert all(len(pages) <= -(-len(request.tokens) // P) for request, pages in tables.items())
        assert pool.num_used == len(set().union(*tables.values())) == pool.num_pages - pool.num_free

    def drain(self):
        """Returns the time taken."""
        start = self.now
        while self.loop._active:
            self.step()
        for generation, (prompt, new_tokens) in self.asked.items():
            history = list(prompt)
            for _ in range(new_tokens):
                history.append(self.rule(history))
            assert self.replies[generation] == history[len(prompt) :]
        self.asked.clear()
        assert self.scheduler.cache.usage == 0
        if self.draft and self.draft.cache_size.slots:
            assert self.loop.speculator._draft.slots.pool.num_used == 0
        return self.now - start


prompts = st.tuples(st.integers(0, 3 * P), st.lists(st.integers(0, 2), min_size=1, max_size=P)).map(
    lambda x: [0] * x[0] + x[1]
)
actions = st.one_of(
    st.tuples(prompts, st.integers(1, 4 * P), st.sampled_from(list(TIER_DELAYS))), st.integers(0, 9), st.none()
)
drafts = st.sampled_from([{}, {"vocabulary": 2}, {"vocabulary": 300}, {"context": 3 * P}, {"slots": 3}, {"slots": 20}])


@pytest.mark.parametrize(
    ("kinds", "examples"),
    [
        ({}, 200),
        ({"windows": [5], "spare_window_pages": 2}, 80),
        ({"slots": 9}, 80),
        ({"windows": [2, 8], "slots": 16}, 80),
    ],
    ids=["full attention", "window", "recurrent", "both"],
)
def test_draft_tokens_change_no_reply_and_no_history_whatever_happens_around_them(kinds, examples):
    seen = []

    @settings(max_examples=examples)
    @given(
        st.integers(8, 16),
        st.integers(1, 16),
        st.booleans(),
        st.sampled_from([(True, False), (False, True), (True, True)]),
        drafts,
        st.lists(actions, min_size=10, max_size=50),
    )
    def check(pages, budget, prefix_cache, sources, draft_options, script):
        options = {"pages": pages, "budget": budget, "prefix_cache": prefix_cache, "draft_size": 0.01, **draft_options}
        draft = erring(two_tokens, 0.2) if sources[1] else None
        with closing(
            Simulation(two_tokens, ngram=sources[0], draft=draft, cost=lambda _: 1, kinds=kinds, **options)
        ) as simulation:
            for action in script:
                if isinstance(action, tuple):
                    simulation.add(*action)
                elif action is not None and action < len(simulation.asked):
                    simulation.cancel(action)
                else:
                    simulation.step()
            simulation.drain()
            done = simulation.scheduler
            seen.append(done.num_preemptions and 0 < done.num_accepted_tokens < done.num_draft_tokens)

    check()
    assert sum(seen) > examples / 10


def speedup(rule, batches, *, cost=roofline, prompt_tokens=50, **options):
    """Of batches of (requests, new tokens), one after another."""
    seconds = []
    for own in ({}, options):
        rng = random.Random(0)
        with closing(Simulation(rule, cost=cost, **own)) as simulation:
            for requests, new_tokens in batches:
                for _ in range(requests):
                    simulation.add(rng.randbytes(prompt_tokens), new_tokens)
                simulation.drain()
            seconds.append(simulation.now)
    return seconds[0] / seconds[1]


def test_right_draft_tokens_save_most_of_what_the_costs_allow():
    assert speedup(copying, [(1, 300)], ngram=True) > 3.8  # of at most 4.5
    assert speedup(unpredictable, [(1, 300)], draft=erring(unpredictable, 0.3)) > 1.6  # of at most 1.8


@pytest.mark.parametrize(
    ("rule", "batches", "options"),
    [
        (unpredictable, [(1, 64)] * 3, {"ngram": True}),
        (unpredictable, [(1, 64)] * 3, {"draft": erring(unpredictable, 1)}),
        (unpredictable, [(1, 200)], {"draft": unpredictable, "draft_size": 1.5}),
        (unpredictable, [(1, 3)], {"draft": unpredictable, "prompt_tokens": 1000}),
        (unpredictable, [(16, 64)], {"draft": erring(unpredictable, 0.4)}),
        (two_tokens, [(16, 64)], {"ngram": True}),
        (two_tokens, [(1, 200)], {"ngram": True, "cost": lambda tokens: tokens}),
    ],
    ids=["no repeats", "wrong draft", "slow draft", "short answer", "crowd, draft", "crowd, ngram", "no spare work"],
)
def test_it_backs_off_where_drafting_does_not_pay(rule, batches, options):
    assert speedup(rule, batches, **options) > 0.96


def test_a_request_whose_draft_tokens_are_all_doubtful_soon_stops_trusting_the_others():
    unknown, sure, doubtful, engine = (
        DraftKind("draft", 0.6),
        DraftKind("draft", 0.95),
        DraftKind("draft", 0.05),
        AcceptanceRates(256, 12),
    )
    for number in range(100):
        engine.record(sure, number % 4 > 0)
    request = AcceptanceRates(64, 3, engine)
    assert request.mean_rate(unknown) > 0.7
    for number in range(12):
        request.record(doubtful, number == 0)
        request.record(DraftKind("ngram", 0.5), True)
    assert request.mean_rate(unknown) < 0.2


def test_it_starts_again_once_the_load_has_gone_or_the_draft_tokens_improve():
    wrong = [1]
    with closing(Simulation(unpredictable, draft=lambda history: unpredictable(history) ^ wrong[0])) as simulation:
        for requests in (16, 1):
            for number in range(requests):
                simulation.add([number] * 50, 150)
            simulation.drain()
        wrong[0] = 0
        simulation.add([99] * 50, 300)
        assert simulation.drain() < 300 / 2


def test_a_draft_that_was_timed_at_a_bad_moment_is_tried_again():
    with closing(Simulation(unpredictable, draft=erring(unpredictable, 0.3))) as simulation:
        usual = simulation.draft.cost
        simulation.draft.cost = lambda tokens: usual(tokens) * (8 if simulation.now < 100 else 1)
        simulation.add([1] * 50, 600)
        assert simulation.drain() < 0.75 * 600


def test_a_machine_that_speeds_up_slows_down_and_stalls_does_not_mislead_it():
    rng, steps = random.Random(1), iter(range(10**6))

    def disturbed(tokens):
        return roofline(tokens) * (3 if next(steps) // 40 % 2 else 1) * (4 if rng.random() < 0.1 else 1)

    with closing(Simulation(unpredictable, draft=erring(unpredictable, 0.3), cost=disturbed)) as simulation:
        simulation.add([1] * 50, 600)
        simulation.drain()
        assert simulation.scheduler.num_steps < 600 / 2


def test_the_draft_skips_a_prefix_that_it_has_computed():
    with closing(Simulation(unpredictable, draft=unpredictable, draft_size=0.01)) as simulation:
        for ending in (1, 2):
            before = simulation.draft.computed
            simulation.add([7] * 200 + [ending], 30)
            simulation.drain()
        assert before > 200 and 10 < simulation.draft.computed - before < 40


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [3, 4, 9, 2]),
        ([1, 7, 1, 8, 0, 1], [8, 0, 1, 8]),
        ([0xD800, 200_000, 0xD800], [200_000, 0xD800] * 2),
    ],
)
def test_the_lookup_continues_the_latest_of_the_longest_matches(tokens, expected):
    assert [token for _, (token, _) in zip(range(4), NgramLookup(tokens).propose(), strict=False)] == expected
