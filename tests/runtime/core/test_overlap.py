"""Steps that are queued before the last is read, on a stand-in device that runs each as late as it may."""

import random
import threading
import zlib
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from stand_in_caches import Caches, P

from precast.runtime import SamplingParams
from precast.runtime.core.generation import Generation
from precast.runtime.core.loop import StepLoop
from precast.runtime.core.scheduler import TIER_DELAYS, Scheduler
from precast.runtime.plan.step_limits import StepLimits
from precast.runtime.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(tiny.tokenizer_files())
VOCAB_SIZE = 259
STOP = 3


def rule(history):
    """Mostly two tokens, so that requests share prefixes."""
    return [0, 0, 0, 0, 1, 1, 2, STOP][zlib.crc32(history) % 8]


class Device:
    """Each place in a pool holds the tokens that led to it, so that a wrong read, or a wrong order, shows."""

    samples, vocab_size, cache_size, limits = True, VOCAB_SIZE, None, None

    def __init__(self, windows):
        self.windows, self.pools, self.states = windows, [{} for _ in range(1 + len(windows))], {0: b""}
        self.queued, self.chosen = deque(), []

    def queue(self, step):
        assert len(self.queued) < 2 and all(is_sampled for _, is_sampled in self.queued)
        is_sampled = all(x.samplings or not x.needs_logits for x in step if x.num_logits)
        self.queued.append((step, is_sampled))
        return SimpleNamespace(is_sampled=is_sampled, wait=lambda: self.run(self.queued.popleft()[0]))

    def run(self, step):
        rows, chosen = [], []
        for segment in step:
            tokens = bytes(self.chosen[-1 - token] if token < 0 else token for token in segment.tokens)
            last = segment.start - 1
            history = self.pools[0][segment.page_table[last // P], last % P] if segment.start else b""
            assert len(history) == segment.start
            if segment.state_writes:
                assert self.states[segment.state_read] == history
                self.states |= {slot: (history + tokens)[:stop] for stop, slot in segment.state_writes.items()}
            history += tokens
            tables = [(0, segment.page_table), *segment.window_tables]
            for pool, window, (first, pages) in zip(self.pools, [10**6, *self.windows], tables, strict=True):
                for i in range(max(segment.start - window, 0), segment.stop):
                    if i >= segment.start:
                        pool[pages[i // P - first], i % P] = history[: i + 1]
                    assert pool[pages[i // P - first], i % P] == history[: i + 1]
            for stop in range(segment.stop - segment.num_logits, segment.stop):
                chosen.append(token := rule(history[: stop + 1]))
                on_device = segment.samplings or not segment.needs_logits
                rows.append(token if on_device else np.eye(1, VOCAB_SIZE, token, dtype=np.float32)[0])
        self.chosen = chosen
        return rows

    def close(self):
        pass


class Stages(Device):
    """The first stage runs each step as early as it may, and the last as late."""

    samples = False

    def __init__(self, windows, count):
        super().__init__(windows)
        self.first, self.num_stages, self.num_full = Device(windows), count, 0

    def queue(self, step):
        self.first.run(step)
        self.queued.append(step)
        assert len(self.queued) <= self.num_stages
        self.num_full += len(self.queued) == self.num_stages
        return SimpleNamespace(is_sampled=False, wait=lambda: self.run(self.queued.popleft()))


def expected_reply(prompt, max_tokens):
    history = bytes(prompt)
    while len(history) < len(prompt) + max_tokens and history[len(prompt) :][-1:] != bytes([STOP]):
        history += bytes([rule(history)])
    return list(history[len(prompt) :])


def simulate(seed, kinds, stages=1):
    """Add and cancel requests at random between steps, with the loop's own thread parked."""
    rng = random.Random(seed)
    budget = rng.randint(1, 16)
    limits = StepLimits(budget, rng.randint(1, budget), budget)
    caches = Caches(rng.randint(8, 14), limits, prefix_cache=seed % 3 > 0, **kinds)
    scheduler = Scheduler(caches.manager, limits)
    windows = kinds.get("windows", [])
    loop = StepLoop(scheduler, Stages(windows, stages) if stages > 1 else Device(windows))
    resume = threading.Event()
    loop._commands.put(resume.wait)
    wanted, replies = {}, {}
    try:
        for turn in range(10**4):
            if turn < 60 and rng.random() < 0.35:
                prompt = [0] * rng.randint(0, 3 * P) + rng.choices(range(3), k=rng.randint(1, P))
                max_tokens = rng.randint(1, 4 * P)
                params = SamplingParams(temperature=0, stop_token_ids=[STOP], presence_penalty=rng.choice([0, 1e-6]))
                tier = rng.choice(list(TIER_DELAYS))
                generation = Generation(prompt.copy(), params, TOKENIZER, max_tokens=max_tokens, tier=tier)
                if rng.random() < 0.1:
                    generation.watch_logits(lambda *_: None)
                wanted[generation], replies[generation] = expected_reply(prompt, max_tokens), []
                loop._add([generation], lambda own, piece: replies[own].extend(piece.token_ids))
            elif loop._active and rng.random() < 0.04:
                generation, _ = rng.choice(list(loop._active.values()))
                loop._drop([generation])
                wanted[generation] = wanted[generation][: len(replies[generation])]
            elif loop._active:
                loop._step()
                caches.check_counts()
            elif turn >= 60:
                break
    finally:
        loop._active.clear()
        resume.set()
        loop.close()
    assert replies == wanted and scheduler.cache.usage == 0
    ahead = loop.executor.num_full if stages > 1 else loop.overlap.num_overlapped_steps
    return ahead, scheduler.num_steps, scheduler.num_preemptions


EVERY_KIND = pytest.mark.parametrize(
    "kinds",
    [{}, {"windows": [5], "spare_window_pages": 2}, {"slots": 5}, {"windows": [2, 8], "slots": 16}],
    ids=["full attention", "window", "recurrent", "both"],
)


@EVERY_KIND
def test_steps_in_flight_through_stages_give_each_request_its_own_reply(kinds):
    full, steps, preemptions = map(sum, zip(*(simulate(seed, kinds, 2 + seed % 3) for seed in range(40)), strict=True))
    assert full > steps / 4 and preemptions > 20


@EVERY_KIND
def test_running_ahead_changes_no_reply_whatever_stops_cancels_or_preempts(kinds):
    overlapped, steps, preemptions = np.sum([simulate(seed, kinds) for seed in range(60)], axis=0)
    assert 0.5 * steps < overlapped < steps and preemptions > 20
