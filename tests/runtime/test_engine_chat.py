"""Tools, reasoning and templates through `Engine`, `AsyncEngine` and the terminal, with a scripted model."""

import asyncio
import json

import pytest
import scripted
from chat_templates import TEMPLATES
from scripted import call, say
from serving import wait_until

from precast.cli.main import main
from precast.runtime import AsyncEngine, Engine, EngineError, ModelError, OptionError, SamplingParams

TOOLS = [{"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}]
ASKED = [{"role": "user", "content": say("<think>Add.</think>" + call("add", '{"a": 1}'))}]
SHORT = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)


@pytest.fixture(autouse=True)
def script(monkeypatch):
    scripted.install(monkeypatch.setattr)


def test_a_round_trip_whole_or_streamed(agent_plan):
    with Engine(agent_plan) as engine:
        done = engine.chat(ASKED, tools=TOOLS)
        assert (done.text, done.reasoning, done.finish_reason) == ("", "Add.", "tool_calls")
        assert [(x.name, x.arguments) for x in done.tool_calls] == [("add", '{"a": 1}')]
        pieces = list(engine.stream(ASKED, tools=TOOLS))
        assert "".join(piece.reasoning for piece in pieces) == "Add." and pieces[-1].finish_reason == "tool_calls"
        assert [x.arguments for piece in pieces for x in piece.tool_calls] == ['{"a": 1}']
        result = {"role": "tool", "tool_call_id": done.tool_calls[0].id, "content": say("Two.")}
        answer = engine.chat([*ASKED, done.message, result], tools=TOOLS)
        assert answer.text == "Two." and answer.cached_tokens > done.prompt_tokens
        with pytest.raises(OptionError, match="tools needs a conversation"):
            engine.stream("Hi", tools=TOOLS)


def test_an_option_that_is_none_is_the_same_as_an_absent_one(agent_plan):
    asked = [{"role": "user", "content": say(call("add", "{}") + "\n" + call("add", "{}"))}]
    with Engine(agent_plan) as engine:
        assert len(engine.chat(asked, tools=TOOLS, tool_choice=None, parallel_tool_calls=None).tool_calls) == 2


def test_the_async_engine_gives_what_the_engine_does(agent_plan):
    async def use():
        async with AsyncEngine(agent_plan) as engine:
            both = await asyncio.gather(engine.generate(["a", "b"], SHORT), engine.chat(ASKED, tools=TOOLS))
            text = "".join([piece.text async for piece in engine.stream("a", SHORT)])
            with pytest.raises(OptionError, match="too long"):
                await engine.generate("a" * 20000)
        with pytest.raises(EngineError, match="closed"):
            await engine.generate("a")
        return *both, text

    generated, chatted, text = asyncio.run(use())
    with Engine(agent_plan) as engine:
        assert generated == engine.generate(["a", "b"], SHORT) and text == generated[0].text
    assert chatted.tool_calls[0].arguments == '{"a": 1}'


def test_cancelling_a_task_cancels_its_request(agent_plan):
    async def cancel(engine, scheduler):
        task = asyncio.create_task(engine.generate("a", SamplingParams(ignore_eos=True)))
        while not scheduler.running:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])

    with AsyncEngine(agent_plan) as engine:
        scheduler = engine._core.loop.scheduler
        asyncio.run(cancel(engine, scheduler))
        wait_until(lambda: not scheduler.running)
        assert scheduler.num_steps < 16000 and len(asyncio.run(engine.generate("a", SHORT))[0].token_ids) == 20


def test_run_with_a_template_that_opens_a_thought_prints_the_json_alone(agent_plan, tmp_path, capsys):
    (template := tmp_path / "own.jinja").write_text(TEMPLATES["opened thought"], encoding="utf-16")
    prompt, schema = say('Hm.\n</think>\n\n{"a": 5}'), json.dumps(TOOLS[0]["parameters"])
    assert main(["run", str(agent_plan), prompt, "--json-schema", schema, "--chat-template", str(template)]) == 0
    assert capsys.readouterr() == ('{"a": 5}\n', "Hm.\n\n")


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (None, OptionError, "Cannot read"),
        ("", OptionError, "not a chat template"),
        ('{"chat_template": "{{ messages }}"}', OptionError, "not a chat template"),
        ("{% for m in messages %}", ModelError, "cannot be read"),
    ],
)
def test_a_bad_template_is_refused_at_the_start(agent_plan, tmp_path, content, error, message):
    if content is not None:
        (tmp_path / "own").write_text(content)
    with pytest.raises(error, match=message):
        Engine(agent_plan, chat_template=tmp_path / "own")


def test_inspect_shows_what_was_learned(agent_plan, tiny_plan, capsys):
    assert main(["inspect", str(agent_plan), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["chat"]["origin"] == "template"
    assert main(["inspect", str(tiny_plan())]) == 0
    assert "taught by Precast" in capsys.readouterr().out
