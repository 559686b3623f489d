import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from oracles import log_softmax

from precast.runtime import Engine, EngineError, OptionError, SamplingParams
from precast.runtime.core import loop


@pytest.fixture
def engine(tiny_plan):
    with Engine(tiny_plan()) as opened:
        yield opened


def seeded(max_tokens=20, **options):
    return SamplingParams(**{"max_tokens": max_tokens, "seed": 3, "ignore_eos": True, **options})


def test_generation_agrees_with_the_logits_of_the_whole_sequence(engine):
    (done,) = engine.generate([[5, 6, 7]], seeded(temperature=0, logprobs=2))
    rows = log_softmax(engine.logits([5, 6, 7, *done.token_ids[:-1]])[2:])
    assert done.token_ids == rows.argmax(axis=-1).tolist()
    np.testing.assert_allclose([entry.logprob for entry in done.logprobs], rows.max(axis=-1), atol=1e-5)
    assert (done.finish_reason, done.prompt_tokens) == ("length", 3)


@pytest.mark.parametrize("max_tokens", range(1, 13))
def test_a_stream_adds_up_to_the_plain_reply(engine, max_tokens):
    params = seeded(max_tokens, logit_bias=dict.fromkeys("🦜龘".encode(), 20))
    done, pieces = engine.chat(tiny.CONVERSATION, params), list(engine.stream(tiny.CONVERSATION, params))
    assert "".join(piece.text for piece in pieces) == done.text == bytes(done.token_ids).decode(errors="replace")
    assert [piece.finish_reason for piece in pieces] == [None] * (max_tokens - 1) + ["length"]


def test_threads_share_one_engine_and_get_their_own_replies(engine):
    prompts, each = [f"prompt {i}" for i in range(12)], [seeded(seed=i) for i in range(12)]
    with ThreadPoolExecutor(6) as callers:
        apart = list(callers.map(lambda prompt, params: engine.generate(prompt, params)[0].token_ids, prompts, each))
    assert apart == [done.token_ids for done in engine.generate(prompts, each)]
    assert len(set(map(tuple, apart))) == 12


def test_closing_a_stream_cancels_it(engine):
    loop, resume = engine._core.loop, threading.Semaphore(1)
    step = loop.executor.run
    loop.executor.run = lambda chunks: resume.acquire() and step(chunks)
    stream = engine.stream("a", seeded(1000))
    next(stream)
    stream.close()
    resume.release(2000)
    engine.generate("b", seeded(1))
    assert loop.scheduler.num_steps <= 3 and loop.scheduler.cache.pool.num_used == 0


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([1] * 1024, "1024 tokens.*context"),
        ([], "empty"),
        ([259], "0 to 258"),
        ([-1], "0 to 258"),
        (7, "text or"),
        ("\ud800", "Unicode"),
    ],
)
def test_a_bad_prompt_is_refused_and_the_engine_goes_on(engine, prompt, message):
    with pytest.raises(OptionError, match=message):
        engine.generate(["fine", prompt], seeded())
    assert len(engine.generate("fine", seeded())[0].token_ids) == 20


def test_a_reply_ends_where_the_context_does(engine):
    (done,) = engine.generate([[1] * 1020], seeded(50))
    assert (len(done.token_ids), done.finish_reason) == (4, "length")


def test_a_request_that_cannot_fit_the_pool_is_refused_at_once(tiny_plan):
    with Engine(tiny_plan(), kv_cache_tokens=64) as engine:
        for prompt, max_tokens in (([1] * 65, 1), ([1] * 10, 56)):
            with pytest.raises(OptionError, match="KV cache of 64"):
                engine.stream(prompt, seeded(max_tokens))
        assert [len(done.token_ids) for done in engine.generate([[1] * 10] * 2, [seeded(55), seeded(None)])] == [55, 55]


def test_a_failure_in_a_step_reaches_every_caller(engine):
    engine._core.loop.executor.run = lambda chunks: 1 / 0
    for _ in range(2):
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            engine.generate(["a", "b"], seeded())


def test_a_model_whose_every_step_is_slow_is_not_taken_for_stalled_for_ever(engine, monkeypatch):
    clock, stalls = [0], []
    step_loop = engine._core.loop
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def run(step, real=step_loop.executor.run):
        clock[0] += 100
        stalls.append(step_loop.stalled_seconds)
        return real(step)

    step_loop.executor.run = run
    engine.generate("a", seeded(3))
    assert stalls == [100, 0, 0]


def test_closing_ends_the_threads(tiny_plan):
    before = set(threading.enumerate())
    with Engine(tiny_plan(), threads=3) as engine:
        assert len(set(threading.enumerate()) - before) == 4  # and one that guards the weights
    assert set(threading.enumerate()) <= before
    with pytest.raises(EngineError, match="closed"):
        engine.generate("a")


def test_running_a_plan_never_loads_the_compiler(tiny_plan):
    script = f"""
import sys
from precast.cli.main import main
assert main(["run", {str(tiny_plan())!r}, "-p", "hi", "--max-tokens", "3"]) == 0
assert not {{"tvm", "onnx", "onnx_ir", "onnxruntime", "precast.compiler"}} & set(sys.modules)
maps = open("/proc/self/maps").read()
assert "libtvm_runtime.so" in maps and "libtvm_compiler" not in maps
"""
    subprocess.run([sys.executable, "-c", script], check=True)
