"""A fleet's replies against one process's, while replicas come and go."""

import random
import shutil
import threading
from contextlib import closing
from dataclasses import replace

import adapters
import numpy as np
import pytest
import tiny
from serving import wait_until
from stand_in_cluster import Cluster, without_shared_disk

from precast.runtime import EngineError, OptionError, PlanError, SamplingParams
from precast.runtime.api.endpoints import ENDPOINTS
from precast.runtime.api.job import Context
from precast.runtime.cluster import fleet, link, worker
from precast.runtime.cluster.client import ClusterClient
from precast.runtime.core.generation import is_last
from precast.runtime.core.loop import StepLoop
from precast.runtime.engine_client import EngineOptions
from precast.runtime.engine_core import EngineCore
from precast.runtime.pooler import Pooler

OPTIONS = EngineOptions(threads=1, kv_cache_tokens=4096)
LONG = SamplingParams(max_tokens=40, seed=1, logprobs=2, ignore_eos=True)
TOOL = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60, "seed": 3}
BODIES = [
    ("/v1/completions", {"prompt": "Hello there", "echo": True, "logprobs": 2, "max_tokens": 30, "seed": 1, "n": 2}),
    ("/v1/completions", {"prompt": "Hello there", "echo": True, "logprobs": 0, "max_tokens": 0}),
    ("/v1/completions", {"prompt": "a", "max_tokens": 50, "temperature": 0, "repetition_penalty": 1.5}),
    ("/v1/chat/completions", CHAT | {"presence_penalty": 1, "logit_bias": {"65": 2}, "min_tokens": 30, "top_p": 0.9}),
    ("/v1/chat/completions", CHAT | {"structured_outputs": {"regex": "(é|日本|[a-f]){25}"}, "logprobs": True}),
    (
        "/v1/chat/completions",
        CHAT | {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required", "thinking_budget": 0},
    ),
    ("/v1/chat/completions", CHAT | {"thinking_budget": 9, "structured_outputs": {"regex": "[a-f]{20}"}}),
    (
        "/v1/chat/completions",
        CHAT
        | {"messages": [*CHAT["messages"], {"role": "assistant", "content": "abc"}], "continue_final_message": True}
        | {"structured_outputs": {"regex": "abc[0-9]{20}"}},
    ),
    (
        "/v1/messages",
        {"messages": CHAT["messages"], "max_tokens": 900, "temperature": 0, "stop_sequences": list("abcdefgh")},
    ),
]


class Gate:
    """Holds every engine before a step, so that a fault comes at a known place."""

    def __init__(self, patch):
        self.permits = threading.Semaphore(0)
        self.is_open = False
        real = StepLoop._step

        def step(loop):
            if self.is_open or self.permits.acquire(timeout=0.005):
                real(loop)

        patch.setattr(StepLoop, "_step", step)

    def let_through(self, run, num_events):
        """Allow one step after another, until there have been so many more events."""
        wanted = run.count() + num_events
        wait_until(lambda: run.count() >= wanted or (not self.permits._value and self.permits.release()))


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.is_open = True


class Run:
    """Some generations that have been submitted, and their events so far."""

    def __init__(self, core, generations):
        self.events = {generation: [] for generation in generations}
        core.loop.submit(generations, lambda generation, event: self.events[generation].append(event))

    def count(self):
        return sum(map(len, self.events.values()))

    def is_done(self):
        return all(own and is_last(own[-1]) for own in self.events.values())

    def wait(self):
        wait_until(self.is_done)
        return list(self.events.values())


def start(core, prompts, params=LONG):
    return Run(core, [core.prepare(prompt, params) for prompt in prompts])


def alone(plan, prompts, params=LONG, options=OPTIONS):
    with closing(EngineCore(plan, options)) as core:
        return start(core, prompts, params).wait()


def without_ids(value):
    if isinstance(value, dict):
        return {
            key: without_ids(x) for key, x in value.items() if key not in ("id", "created", "prompt_tokens_details")
        }
    return list(map(without_ids, value)) if isinstance(value, list) else value


def test_every_kind_of_request_goes_on_unchanged_through_one_lost_replica_after_another(agent_plan, gate, monkeypatch):
    monkeypatch.setattr(fleet, "MAX_LOSSES", 100)

    def answers(core, disturb):
        jobs = [ENDPOINTS[path].prepare(Context(core), {"model": "any", **body}) for path, body in BODIES]
        run = Run(core, [generation for job in jobs for generation in job.generations])
        disturb(run)
        run.wait()
        return [without_ids(job.whole([run.events[x] for x in job.generations])) for job in jobs]

    def disturb(run):
        for num_events in (1, 60, 1, 40, 40):
            gate.let_through(run, num_events)
            cluster.busiest().kill()
            cluster.wait_until_loaded(cluster.add())
        gate.is_open = True

    with Cluster(1) as cluster, closing(ClusterClient(agent_plan, OPTIONS, cluster.fleet)) as core:
        found = answers(core, disturb)
        assert cluster.fleet.num_resumed > 20
    with closing(EngineCore(agent_plan, OPTIONS)) as core:
        expected = answers(core, lambda _: None)
    for answer in (found[-1], expected[-1]):
        del answer["usage"]  # whose split follows the cache
    assert found == expected and found[-1]["stop_sequence"] and found[5]["choices"][0]["message"]["tool_calls"]


def test_a_reply_with_no_seed_is_one_draw_however_often_it_moves(tiny_plan, gate):
    with Cluster(2) as cluster, closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as core:
        generation = core.prepare("Hi", SamplingParams(max_tokens=30, ignore_eos=True))
        run = Run(core, [generation])
        gate.permits.release(10)
        wait_until(lambda: run.count() == 10)
        cluster.busiest().kill()
        gate.is_open = True
        assert run.wait() == Run(core, [generation]).wait() and cluster.fleet.num_resumed == 1
        assert run.wait() != start(core, ["Hi"], SamplingParams(max_tokens=30, ignore_eos=True)).wait()


def test_hybrids_have_the_same_bits_under_random_faults(hybrid_plan, monkeypatch):
    monkeypatch.setattr(fleet, "MAX_LOSSES", 100)
    rng = random.Random(0)
    prompts = [tiny.TOKENS[: rng.choice([1, 40, 90])] + tiny.TOKENS[i : i + 5] for i in range(12)]
    expected = alone(hybrid_plan, prompts)
    gate = Gate(monkeypatch)
    with Cluster(2) as cluster, closing(ClusterClient(hybrid_plan, OPTIONS, cluster.fleet)) as core:
        run = start(core, prompts)
        for _ in range(4):
            gate.let_through(run, rng.randint(1, 60))
            cluster.busiest().kill()
            cluster.wait_until_loaded(cluster.add())
        gate.is_open = True
        assert run.wait() == expected and cluster.fleet.num_resumed >= 12


def test_a_replica_that_falls_silent_and_comes_back_repeats_nothing(tiny_plan, monkeypatch):
    expected = alone(tiny_plan(), ["a", "b", "c", "d"])
    gate = Gate(monkeypatch)
    monkeypatch.setattr(worker, "HEARTBEAT_SECONDS", 0.02)
    with Cluster(2) as cluster, closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as core:
        run = start(core, "abcd")
        gate.permits.release(10)
        wait_until(lambda: run.count() == 20)
        silent = cluster.busiest()
        silent.before["poll"] = lambda: setattr(silent, "is_cut_off", True)
        with monkeypatch.context() as patch:
            patch.setattr(link, "SILENCE_SECONDS", 1)
            gate.permits.release(4)
            wait_until(lambda: cluster.fleet.num_resumed)
        silent.before.clear()
        silent.is_cut_off = False
        cluster.wait_until_loaded(silent)
        gate.is_open = True
        assert run.wait() == expected

        monkeypatch.setattr(worker, "SESSION_SECONDS", 0.9)
        wait_until(lambda: silent.ask("demand") == 0 and len(silent.worker._sessions) == 1)
        assert len(silent.engines) == 1 and start(core, "abcd").wait() == expected


def test_a_request_that_fails_every_engine_is_given_up_and_the_others_finish(tiny_plan, monkeypatch, caplog):
    expected = alone(tiny_plan(), ["a", "b"])
    real = StepLoop._step

    def step(loop):
        assert all(request.tokens[0] != 200 for request in loop._active)
        real(loop)

    monkeypatch.setattr(StepLoop, "_step", step)
    with Cluster(4) as cluster, closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as core:
        *others, (error,) = start(core, ["a", "b", [200]]).wait()
        assert others == expected and "3 replicas in a row" in str(error) and "its engine failed" in caplog.text
        assert cluster.fleet.num_replicas == 1 and cluster.fleet.is_serving()


def test_requests_wait_for_a_replica_but_not_for_ever(tiny_plan, monkeypatch):
    with Cluster(1) as cluster, closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as core:
        cluster.replicas[0].kill()
        wait_until(lambda: not cluster.fleet.is_serving())
        run = start(core, ["a"])
        wait_until(lambda: core.loop.stats().num_requests_waiting == 1)
        later = cluster.add()
        assert run.wait() == alone(tiny_plan(), ["a"])

        monkeypatch.setattr(fleet, "NO_REPLICA_SECONDS", 0.1)
        later.kill()
        ((error,),) = start(core, ["a"]).wait()
        assert error.status == 503 and "ray status" in str(error)


def test_a_cancelled_request_stops_on_its_replica_even_if_the_cancellation_gets_there_first(tiny_plan, gate):
    with Cluster(1) as cluster, closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as core:
        (replica,) = cluster.replicas
        (engine,) = replica.engines
        (model,) = replica.worker._models.values()
        unpack = model.unpacker.unpack
        model.unpacker.unpack = lambda packed: wait_until(lambda: replica.count("cancel")) and unpack(packed)
        run = start(core, ["a"])
        core.loop.cancel(list(run.events))
        wait_until(lambda: engine.loop._active)
        gate.permits.release()
        wait_until(lambda: not engine.loop._active)
        assert not run.count() and engine.loop.stats().steps <= 1


def test_conversations_return_to_their_caches(tiny_plan):
    rng = random.Random(0)
    system = tiny.TOKENS[:40]
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)

    def count_hits(core):
        histories = [system + rng.choices(range(256), k=30) for _ in range(12)]
        hits = 0
        for _ in range(4):
            rng.shuffle(histories)
            run = start(core, histories, params)
            for history, pieces in zip(histories, run.wait(), strict=True):
                history += [piece.token_ids[0] for piece in pieces] + rng.choices(range(256), k=10)
            hits += sum(generation.num_cached_tokens for generation in run.events)
        return hits

    with closing(EngineCore(tiny_plan(), OPTIONS)) as core:
        single = count_hits(core)
    with Cluster(3) as cluster, closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as core:
        assert count_hits(core) >= 0.9 * single
        assert all(replica.engines[0].loop.stats().steps > 50 for replica in cluster.replicas)
        assert wait_until(
            lambda: core.loop.stats().steps == sum(x.engines[0].loop.stats().steps for x in cluster.replicas)
        )


def test_a_new_replica_takes_over_requests_that_wait(tiny_plan, monkeypatch):
    prompts = [[i, 1] for i in range(40)]
    params = SamplingParams(max_tokens=3, seed=0, ignore_eos=True)
    expected = alone(tiny_plan(), prompts, params)
    gate = Gate(monkeypatch)
    monkeypatch.setattr(worker, "HEARTBEAT_SECONDS", 0.02)
    with Cluster(1) as cluster, closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as core:
        run = start(core, prompts, params)
        wait_until(lambda: cluster.replicas[0].ask("demand") == 40 / 16 + 1)
        new = cluster.add()
        wait_until(lambda: new.engines and new.engines[0].loop.stats().num_requests_waiting == 20)
        gate.is_open = True
        assert run.wait() == expected and not cluster.fleet.num_resumed


def test_a_request_goes_only_to_a_replica_whose_cache_holds_it(tiny_plan, monkeypatch):
    expected = alone(tiny_plan(), [tiny.TOKENS])
    gate = Gate(monkeypatch)
    with Cluster(1) as cluster, closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as core:
        run = start(core, [tiny.TOKENS])
        cluster.wait_until_loaded(small := cluster.add(kv_cache_tokens=64))
        wait_until(lambda: core.cache_tokens == 64)
        with pytest.raises(OptionError, match="KV cache of 64"):
            core.prepare(tiny.TOKENS, LONG)
        cluster.replicas[0].kill()
        wait_until(lambda: cluster.fleet.num_resumed)
        cluster.add()
        gate.is_open = True
        assert run.wait() == expected and not small.count("submit")


def test_a_reply_finishes_on_its_own_plan_on_a_node_that_never_had_it(tiny_plan, tmp_path, monkeypatch):
    expected = {quant: alone(tiny_plan(quant), ["a"]) for quant in ("int4", "int8")}
    assert expected["int4"] != expected["int8"]
    gate = Gate(monkeypatch)
    without_shared_disk(monkeypatch)
    served = shutil.copytree(tiny_plan("int4"), tmp_path / "plan")
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path / "first"))
    with Cluster(1) as cluster, closing(ClusterClient(served, OPTIONS, cluster.fleet)) as old:
        run = start(old, ["a"])
        gate.permits.release(5)
        wait_until(lambda: run.count() == 5)
        shutil.rmtree(served)
        shutil.copytree(tiny_plan("int8"), served)
        with closing(ClusterClient(served, OPTIONS, cluster.fleet)) as new:
            monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path / "second"))
            cluster.replicas[0].kill()
            second = cluster.add()
            gate.is_open = True
            assert (run.wait(), start(new, ["a"]).wait()) == (expected["int4"], expected["int8"])
            old.close()
            wait_until(lambda: len(second.engines) == 1)
            assert start(new, ["a"]).wait() == expected["int8"]


def test_two_fronts_share_a_replica_and_its_loaded_plan(tiny_plan):
    expected = alone(tiny_plan(), "ab")
    with Cluster(1) as cluster, closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as first:
        with (
            closing(fleet.Fleet(cluster.discover)) as other,
            closing(ClusterClient(tiny_plan(), OPTIONS, other)) as second,
        ):
            runs = start(first, "a"), start(second, "b")
            assert runs[0].wait() + runs[1].wait() == expected
            (engine,) = cluster.replicas[0].engines
        assert start(first, "ab").wait() == expected and cluster.replicas[0].engines == [engine]


def test_a_plan_that_no_replica_can_load_raises_their_error(tiny_plan):
    with Cluster(2) as cluster:
        with pytest.raises(OptionError, match=r"was built for .* not cuda") as raised:
            ClusterClient(tiny_plan(), EngineOptions(target="cuda"), cluster.fleet)
        assert raised.value.field == "target" and cluster.fleet.num_replicas == 2


def test_a_plan_that_ends_each_replica_that_loads_it_is_an_error(tiny_plan):
    def end():
        raise ConnectionError("it ran out of memory")

    with Cluster(1) as cluster:
        cluster.replicas[0].before["open"] = end
        with pytest.raises(EngineError, match="fits in memory"):
            ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)


def test_a_replica_that_cannot_load_a_plan_is_passed_over(tiny_plan, caplog):
    def refuse():
        raise PlanError("It needs a CPU that this is not.")

    with Cluster(2) as cluster:
        cluster.replicas[0].before["open"] = refuse
        with closing(ClusterClient(tiny_plan(), OPTIONS, cluster.fleet)) as core:
            assert start(core, "abc").wait() == alone(tiny_plan(), "abc")
        assert not cluster.replicas[0].count("submit") and "a CPU that this is not" in caplog.text


def test_embeddings_have_the_same_bits(encoder_plan):
    def embed(core):
        batch = Pooler(core).embed([f"text {'x ' * i}" for i in range(20)], None, None)
        core.run_all(batch.generations)
        return batch.rows

    plan = encoder_plan("bert")
    with Cluster(2) as cluster, closing(ClusterClient(plan, EngineOptions(), cluster.fleet)) as core:
        found = embed(core)
        assert all(replica.count("submit") for replica in cluster.replicas)
    with closing(EngineCore(plan, EngineOptions(threads=1))) as core:
        np.testing.assert_array_equal(found, embed(core))


def test_a_draft_model_reaches_the_replicas(tiny_plan, monkeypatch, tmp_path):
    options = EngineOptions(threads=1, draft=tiny_plan("int4"))
    params = SamplingParams(max_tokens=200, temperature=0, ignore_eos=True)
    expected = alone(tiny_plan("int8"), ["a"], params)
    without_shared_disk(monkeypatch)
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(tmp_path))
    with Cluster(1) as cluster, closing(ClusterClient(tiny_plan("int8"), options, cluster.fleet)) as core:
        assert start(core, ["a"], params).wait() == expected
        assert cluster.replicas[0].engines[0].loop.speculator._draft


def test_an_adapter_goes_with_its_request(tiny_plan, tmp_path):
    options = EngineOptions(threads=1, lora={"own": adapters.write_adapter(tmp_path / "adapter", "plain")})
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=0, lora="own")
    with Cluster(1) as cluster, closing(ClusterClient(tiny_plan(), options, cluster.fleet)) as core:
        assert start(core, ["a"], params).wait() == alone(tiny_plan(), ["a"], params, options)
        assert start(core, ["a"], params).wait() != start(core, ["a"], replace(params, lora=None)).wait()
