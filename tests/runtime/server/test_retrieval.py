"""A language model, an embedder and a reranker in one server, and the manual's example for them."""

import json
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import scripted
from serving import Server, wait_until

from precast.cli.plans import plan_for
from precast.runtime import Engine

MANUAL = (Path(__file__).parents[3] / "docs/retrieval.md").read_text()
MODELS = shlex.split(re.search(r"precast serve (.*)", MANUAL)[1])
QUESTION = re.search(r'ask\.py notes "(.*)"', MANUAL)[1]
NOTES = {  # model-written
    "ferry.md": ["On weekdays the ferry leaves at 7:15.", "On Sundays the only ferry leaves at 11:40."],
    "bakery.txt": ["The bakery opens at 6:30, and is shut on Sundays.", "Rye bread is baked on Fridays."],
    "library.txt": ["Books may be borrowed for three weeks."],
    **{f"berth-{n}.txt": [f"Berth {n} takes boats of up to {5 + 3 * n} metres."] for n in range(20)},
}
# Logs a letter for each step: "e" for an encoder's, and "g" for one that generates.
LOGGING_STEPS = """
import sys, time
from precast.runtime.core.loop import StepLoop
def step(self, real=StepLoop._step):
    generates = type(self.scheduler).__name__ == "Scheduler"
    sys.stderr.write("step:g\\n" if generates else "step:e\\n")
    time.sleep(0.002 * generates)
    real(self)
StepLoop._step = step
"""


@pytest.fixture(scope="module")
def three(agent_plan, encoder_plan):
    names = [word for name in MODELS for word in ("--served-model-name", name)]
    plans = agent_plan, encoder_plan("bert"), encoder_plan("bert-reranker")
    with Server(
        *plans, *names, "--max-queue", 4, command=(*scripted.COMMAND[:2], LOGGING_STEPS + scripted.COMMAND[2])
    ) as server:
        yield server


@pytest.fixture
def ask(tmp_path, monkeypatch, capsys):
    def run_example(server, question):
        (tmp_path / "notes").mkdir()
        for name, paragraphs in NOTES.items():
            (tmp_path / "notes" / name).write_text("\n\n".join(paragraphs))
        (tmp_path / "ask.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1])
        monkeypatch.setenv("PRECAST_URL", server.url)
        monkeypatch.setattr(sys, "argv", ["ask.py", str(tmp_path / "notes"), question])
        capsys.readouterr()
        runpy.run_path(str(tmp_path / "ask.py"))
        answer, sources = capsys.readouterr().out.rsplit("\nSources: ")
        return answer, sources.strip().split(", ")

    return run_example


def test_the_manuals_example_answers_from_what_the_engines_would_find(three, encoder_plan, ask):
    question = scripted.say("Noon.")
    files, texts = zip(*((name, text) for name in sorted(NOTES) for text in NOTES[name]), strict=True)
    with Engine(encoder_plan("bert")) as embedder, Engine(encoder_plan("bert-reranker")) as reranker:
        near = np.argsort(-(embedder.embed(texts) @ embedder.embed(question)[0]))[:20]
        best = reranker.rerank(question, [texts[i] for i in near], top_n=3)
    assert ask(three, question) == ("Noon.", list(dict.fromkeys(files[near[x.index]] for x in best)))


def test_a_thousand_texts_never_keep_a_chat_waiting_for_more_than_a_step(three):
    chat = three.hold(prompt=[5], max_tokens=16000, model=MODELS[0])
    wait_until(lambda: three.metric("num_requests_running", MODELS[0]))
    earlier = len(three.log)
    texts = three.send("/v1/embeddings", {"input": ["some words to be embedded"] * 1000, "encoding_format": "base64"})
    assert three.chat(model=MODELS[0], max_tokens=1).choices  # they take one place in the queue
    assert len(json.load(texts.getresponse())["data"]) == 1000
    steps = "".join(re.findall(r"step:(.)", three.log[earlier:]))
    assert three.metric("num_requests_running", MODELS[0]) == 1
    assert steps.count("e") > 20 and "ee" not in steps and "gg" not in steps.strip("g")
    chat.close()


def test_a_request_goes_to_a_model_that_suits_its_route_or_is_told_why_not(three):
    assert three.call("/v1/rerank", {"query": "a", "documents": ["b"]})[1]["model"] == MODELS[2]
    status, body = three.call("/v1/chat/completions", {"model": MODELS[1], "messages": []})
    assert status == 400 and f"{MODELS[1]} is an embedding model" in body["error"]["message"]
    assert [model.task for model in three.client.models.list()] == ["generate", "embed", "rerank"]


@pytest.mark.real_model
@pytest.mark.skipif(not os.environ.get("PRECAST_LARGE_TESTS"), reason="set PRECAST_LARGE_TESTS=1")
def test_the_manuals_example_finds_the_answer_with_its_own_models(ask):
    for model in MODELS:  # which takes longer than a server is given to start
        plan_for(model, None)
    with Server(*MODELS) as server:
        answer, sources = ask(server, QUESTION)
    assert "11:40" in answer and sources[0] == "ferry.md"
