"""Several models behind one address, and plans that are replaced while they are served."""

import gc
import json
import re
import shutil
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import emulated
import openai
import pytest
from harness import precast
from serving import FATAL_TOKEN, HOLD_TOKEN, RIGGED, Server, wait_until

from precast.runtime import Engine, SamplingParams
from precast.runtime.engine_core import EngineCore, EngineOptions
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.summary import summarize
from precast.runtime.server.budget import Demand

PROMPT = [HOLD_TOKEN, 5, 6]
QUANTS = ("int4", "int8")


def logprobs(server, model, prompt=(5, 6), **options):
    reply = server.complete(list(prompt), model=model, logprobs=0, temperature=0, **{"max_tokens": 4, **options})
    return reply.choices[0].logprobs.token_logprobs


@pytest.fixture(scope="module")
def expected(tiny_plan):
    """Each plan's log-probabilities, from an engine of its own."""

    def run(quant, prompt):
        with Engine(tiny_plan(quant), threads=1) as engine:
            (reply,) = engine.generate(
                [prompt], SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
            )
        return [x.logprob for x in reply.logprobs]

    found = {quant: run(quant, [5, 6]) for quant in QUANTS} | {"held": run("int4", PROMPT)}
    assert found["int4"] != found["int8"]
    return found


def test_each_model_answers_to_its_name_and_one_that_fails_fails_alone(tiny_plan, expected):
    second = str(tiny_plan("int8"))
    with Server(tiny_plan(), f"{second}/", "--served-model-name", "org/first", "--threads", 3) as server:
        assert [model.id for model in server.client.models.list()] == ["org/first", second]
        assert server.client.models.retrieve("org/first").task == "generate"
        assert [server.metric("model_loaded", name) for name in ("org/first", second)] == [1, 0]
        with ThreadPoolExecutor(6) as clients:
            replies = list(clients.map(lambda name: logprobs(server, name), ["org/first", second] * 12))
        assert replies == [expected["int4"], expected["int8"]] * 12
        assert server.metric("generation_tokens_total", second) == 48 and server.metric("model_loads_total") == 2
        assert server.chat(model=second).model == second
        assert server.call("/v1/completions", {"prompt": "a"})[1]["model"] == "org/first"

        with pytest.raises(openai.NotFoundError, match="This server has org/first") as refusal:
            server.chat(model="tiny")
        assert refusal.value.code == "model_not_found" and server.call("/v1/models/tiny")[0] == 404
        status, body = server.call("/v1/messages", {"model": ["a"], "messages": [], "max_tokens": 1})
        assert (status, body["error"]["type"]) == (404, "not_found_error")

        with pytest.raises(openai.InternalServerError, match="engine failed"):
            server.complete([FATAL_TOKEN], model=second)
        assert logprobs(server, "org/first") == expected["int4"]
        status, body = server.call("/health")
        assert status == 503 and second in body["error"]["message"]


def test_models_that_do_not_fit_together_take_turns_and_one_that_never_fits_disturbs_nobody(
    tiny_plan, agent_plan, expected
):
    plans = [*map(tiny_plan, QUANTS), agent_plan]
    demands = [Demand.of(Plan(plan), EngineOptions()) for plan in plans]
    small, medium, large = (x.fixed + x.least_cache for x in demands)
    assert small < medium < large
    names = [word for name in (*QUANTS, "large") for word in ("--served-model-name", name)]
    with Server(*plans, *names, "--memory-mib", (medium + 1) / 2**20) as server:
        held = server.hold(prompt=PROMPT, model="int4", max_tokens=4, logprobs=0, temperature=0)
        wait_until(lambda: server.metric("num_requests_running"))
        with pytest.raises(openai.InternalServerError, match=r"large needs .* MiB.*Raise --memory-mib"):
            server.complete(model="large")
        assert logprobs(server, "int8") == expected["int8"]
        assert json.load(held.getresponse())["choices"][0]["logprobs"]["token_logprobs"] == expected["held"]
        assert [server.metric("model_loaded", name) for name in QUANTS] == [0, 1]
        assert logprobs(server, "int4") == expected["int4"] and server.metric("steps_total", "int4") == 8
        assert server.metric("model_loads_total") == 3 and server.call("/health")[0] == 200


def test_a_model_that_is_loading_holds_up_no_other(tiny_plan, tmp_path, expected):
    gate = f"""
import os, time
from precast.runtime.server.versions import Version
def load(self, real=Version.load):
    while self.name != "quick" and not os.path.exists({str(tmp_path / "go")!r}):
        open({str(tmp_path / "loading")!r}, "w").close()
        time.sleep(0.02)
    real(self)
Version.load = load
"""
    names = ["--served-model-name", "quick", "--served-model-name", "slow"]
    with Server(*map(tiny_plan, QUANTS), *names, command=(sys.executable, "-c", gate + RIGGED)) as server:
        waiting = server.send("/v1/completions", {"model": "slow", "prompt": "a"})
        wait_until((tmp_path / "loading").exists)
        assert logprobs(server, "quick") == expected["int4"] and not server.metric("model_loaded", "slow")
        (tmp_path / "go").touch()
        assert waiting.getresponse().status == 200


def test_a_replaced_plan_is_picked_up_with_no_failed_request_and_a_damaged_one_is_not(tiny_plan, tmp_path, expected):
    served = shutil.copytree(tiny_plan(), tmp_path / "plan")
    with Server(served) as server, ThreadPoolExecutor(1) as client:
        done, replies = threading.Event(), []

        def keep_asking():
            while not done.wait(0.01):
                replies.append(logprobs(server, "any"))

        asking = client.submit(keep_asking)
        try:
            held = server.hold(prompt=PROMPT, max_tokens=4, logprobs=0, temperature=0)
            wait_until(lambda: server.metric("num_requests_running"))
            shutil.rmtree(served)
            assert logprobs(server, "any") == expected["int4"]
            shutil.copytree(tiny_plan("int8"), served)
            assert logprobs(server, "any") == expected["int8"]
            assert json.load(held.getresponse())["choices"][0]["logprobs"]["token_logprobs"] == expected["held"]
            wait_until(lambda: "Unloaded" in server.log)

            staged = shutil.copytree(tiny_plan(), tmp_path / "staged")
            (weights,) = (staged / "weights").iterdir()
            whole = weights.read_bytes()
            weights.write_bytes(bytes(len(whole)))
            shutil.copytree(staged, served, dirs_exist_ok=True)  # in place, as `cp -r` does
            assert logprobs(server, "any") == expected["int8"] and "keeps its earlier plan" in server.log
            (served / "weights" / weights.name).write_bytes(whole)
            assert logprobs(server, "any") == expected["int4"]
        finally:
            done.set()
        asking.result()
        assert replies and all(reply in (expected["int4"], expected["int8"]) for reply in replies)
        assert server.metric("model_loads_total") == 3


def test_a_new_plan_that_does_not_load_gives_way_to_the_old_one(tiny_plan, agent_plan, tmp_path):
    (tmp_path / "plan").symlink_to(agent_plan)
    with Server(tmp_path / "plan", "--max-context", 2048) as server:
        before = logprobs(server, "any")
        (tmp_path / "next").symlink_to(tiny_plan("int8"))  # whose context is shorter than that
        (tmp_path / "next").replace(tmp_path / "plan")
        assert logprobs(server, "any") == before and "keeps its earlier plan: max_context" in server.log


def test_two_models_divide_an_emulated_gpu_beside_one_on_the_cpu(drivers, emulated_int4, tiny_plan, expected):
    names = [word for name in ("one", "two", "cpu") for word in ("--served-model-name", name)]
    plans = emulated_int4, emulated_int4, tiny_plan()
    with Server(*plans, *names, "--gpu-layers", 9, env=emulated.environment(drivers, "sm_90")) as server:
        one, two, cpu = (logprobs(server, name) for name in ("one", "two", "cpu"))
        assert one == two == pytest.approx(cpu, abs=0.1) and cpu == expected["int4"]
        assert server.metric("model_loaded") == 3
        tokens = int(re.search(r"Loaded two \(cuda-sm90, .* (\d+) tokens", server.log)[1])
        assert 0.35 < tokens * summarize(emulated_int4)["kv_bytes_per_token"] / 2**27 < 0.425


def test_an_unloaded_model_leaves_nothing_behind(agent_plan):
    core = EngineCore(agent_plan, EngineOptions(threads=1))
    list(core.complete([core.prepare("a", SamplingParams(regex="ab+", max_tokens=3))]))
    parts = list(map(weakref.ref, (core.tokenizer, core.chat.grammars, core.grammars, core.loop.executor)))
    core.close()
    del core
    gc.collect()
    assert [part() for part in parts] == [None] * 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["PLAN"], "Two models are named"), (["--memory-mib", 0.1], "tiny needs"), (["--served-model-name", ""], "empty")],
)
def test_what_cannot_be_served_is_refused_at_the_start(tiny_plan, flags, message):
    result = precast("serve", tiny_plan(), "--port", 0, *(tiny_plan() if x == "PLAN" else x for x in flags))
    assert result.returncode == 2 and message in result.stderr
