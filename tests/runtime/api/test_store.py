"""The store of responses."""

import contextlib
import random

from precast.runtime.api.endpoints import ENDPOINTS
from precast.runtime.api.job import Context
from precast.runtime.api.store import ResponseStore, StoredResponse
from precast.runtime.engine_core import EngineCore, EngineOptions


def sized(size):
    return StoredResponse(None, b"m" * (size // 2), b"r" * (size - size // 2))


def test_the_least_recently_used_response_makes_room():
    store = ResponseStore(max_count=2)
    store.put(None, "a", sized(1))
    store.put(None, "b", sized(1))
    store.get(None, "a")
    store.put(None, "c", sized(1))
    assert [bool(store.get(None, name)) for name in "abc"] == [True, False, True]


def test_the_limits_hold_and_a_busy_key_never_evicts_a_quiet_one():
    chooser = random.Random(0)
    store = ResponseStore(max_bytes=1000, max_count=12)
    store.put("quiet", "kept", sized(100))
    names = []
    for number in range(400):
        names.append((chooser.choice("ab"), str(number)))
        size = chooser.choice([1, 5, 20, 90, 200, 1001])
        store.put(*names[-1], sized(size))
        if chooser.random() < 0.2:
            store.delete(*chooser.choice(names[-9:]))
        held = [stored for name in names if (stored := store.get(*name))]
        assert len(held) + 1 <= 12 and sum(stored.size for stored in held) + 100 <= 1000
    assert held and store.get("quiet", "kept") and not store.get("a", "kept")


def test_a_chain_holds_each_message_once(agent_plan):
    store = ResponseStore()
    sizes, previous = [], None
    with contextlib.closing(EngineCore(agent_plan, EngineOptions(threads=1))) as core:
        for _ in range(12):
            body = {
                "input": "a" * 100,
                "max_output_tokens": 1,
                "logit_bias": {98: 100},
                "previous_response_id": previous,
            }
            job = ENDPOINTS["/v1/responses"].prepare(Context(core, store=store), body)
            response = job.whole([list(core.stream(job.generations[0]))])
            previous = response["id"]
            sizes.append(store.get(None, previous).size)
    assert response["usage"]["input_tokens"] > 1200 and max(sizes) < sizes[0] + 100
