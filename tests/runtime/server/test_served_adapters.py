"""Adapters behind a server, chosen by each request's `model`."""

from concurrent.futures import ThreadPoolExecutor

import adapters
import pytest
import tiny
from harness import precast
from serving import Server

from precast.runtime import Engine, ModelError, OptionError, SamplingParams
from precast.runtime.plan.folder import Plan
from precast.runtime.server.adapters import ServedAdapters

PROMPT = tiny.TOKENS[:40]


def test_every_api_answers_with_the_adapter_that_it_names_and_a_misfit_fails_alone(tiny_plan, tmp_path):
    lora = {name: adapters.write_adapter(tmp_path / name, name) for name in ("plain", "rslora")}
    misfit = adapters.write_adapter(tmp_path / "misfit", "gpt2_layers", "org/gpt2")
    with Engine(tiny_plan(), lora=lora, threads=1) as engine:
        params = [SamplingParams(lora=x, max_tokens=12, temperature=0, logprobs=0) for x in (None, *lora)]
        expected = [[x.logprob for x in reply.logprobs] for reply in engine.generate([PROMPT] * 3, params)]
        messages = [{"role": "user", "content": "Hi"}]
        base_text, text = (engine.chat(messages, own).text for own in params[:2])
    assert base_text != text
    with Server(
        tiny_plan(), "--lora", f"support={lora['plain']}", "--lora", lora["rslora"], "--lora", misfit
    ) as server:
        names = ["tiny", "support", "rslora"]
        cards = server.call("/v1/models")[1]["data"]
        assert [(x["id"], x.get("parent")) for x in cards] == [("tiny", None), ("support", "tiny"), ("rslora", "tiny")]

        def logprobs(name):
            reply = server.complete(PROMPT, model=name, temperature=0, logprobs=0, extra_body={})
            assert reply.model == name
            return reply.choices[0].logprobs.token_logprobs

        with ThreadPoolExecutor(6) as clients:
            assert list(clients.map(logprobs, names * 4)) == expected * 4
        assert server.chat(model="support", temperature=0).choices[0].message.content == text
        common = {"model": "support", "temperature": 0}
        response = server.client.responses.create(input="Hi", max_output_tokens=12, **common)
        assert response.output_text == text and server.client.responses.retrieve(response.id).model == "support"
        message = server.call("/v1/messages", {"messages": messages, "max_tokens": 12, **common})[1]
        assert (message["model"], message["content"][0]["text"]) == ("support", text)

        status, body = server.call("/v1/completions", {"model": "suport", "prompt": "a"})
        assert status == 404 and "tiny, support, rslora" in body["error"]["message"]
        status, body = server.call("/v1/completions", {"model": "misfit", "prompt": "a"})
        assert status == 503 and "trained on, org/gpt2" in body["error"]["message"]
        assert "misfit is not served" in server.log and server.call("/health")[0] == 200


def test_an_adapter_goes_to_the_model_that_it_fits_or_names(tiny_plan, encoder_plan, tmp_path):
    plans = {"embedder": Plan(encoder_plan("bert")), "small": Plan(tiny_plan())}
    unnamed = {"a": adapters.write_adapter(tmp_path / "a", "plain")}
    assert ServedAdapters(unnamed, plans).bases == {"a": "small"}
    plans["large"] = Plan(tiny_plan("int8"))
    assert ServedAdapters({"b": adapters.write_adapter(tmp_path / "b", "plain", "large")}, plans).bases == {
        "b": "large"
    }
    with pytest.raises(ModelError, match=r"fits small and large.*base_model_name_or_path"):
        ServedAdapters(unnamed, plans)
    with pytest.raises(OptionError, match="both named small"):
        ServedAdapters({"small": unnamed["a"]}, plans)


def test_a_wrong_adapter_is_refused_before_any_model_is_compiled(tmp_path):
    result = precast("serve", tmp_path / "no-model", "--port", 0, "--lora", adapters.write_adapter(tmp_path, "dora"))
    assert result.returncode == 2 and "use_dora" in result.stderr
