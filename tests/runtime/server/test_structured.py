"""The tiny model is random, so whatever sense its replies make is the grammar's doing."""

import json
import re

import jsonschema
import pytest
import tiny
from schemas import varied_schema
from serving import Server

from precast.cli.main import main
from precast.runtime import Engine, OptionError, SamplingParams

WHITESPACE = dict.fromkeys(map(str, b" \n\t\r"), 100)
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


def reply_under(server, schema, **options):
    wanted = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    (choice,) = server.chat(response_format=wanted, max_tokens=900, **options).choices
    assert choice.finish_reason == "stop"
    return json.loads(choice.message.content)


def test_200_replies_under_varied_schemas_validate(server):
    for seed in range(200):
        jsonschema.validate(reply_under(server, schema := varied_schema(seed), seed=seed), schema)


def test_a_model_that_prefers_whitespace_still_ends(server):
    jsonschema.validate(reply_under(server, WEATHER, logit_bias=WHITESPACE), WEATHER)
    bias = {**WHITESPACE, str(ord("}")): 50}
    assert server.chat(response_format={"type": "json_object"}, logit_bias=bias).choices[0].message.content == "{}"


def test_patterns_and_choices_hold_for_each_of_n(server):
    pattern, choices = r"\d{3}/[a-c]+é", ["yes", "yes, and", 'no "🦜"', "</s>"]
    texts = [
        x.text
        for x in server.complete(n=8, max_tokens=99, extra_body={"structured_outputs": {"regex": pattern}}).choices
    ]
    assert all(re.fullmatch(pattern, text) for text in texts) and len(set(texts)) > 1
    picks = [
        server.chat(n=8, seed=8 * i, extra_body={"structured_outputs": {"choice": choices}}, temperature=2)
        for i in range(8)
    ]
    assert {choice.message.content for reply in picks for choice in reply.choices} == set(choices)


def test_the_api_and_the_command_take_the_same_formats(tiny_plan, tmp_path, capsys):
    with Engine(tiny_plan()) as engine:
        done = engine.chat([{"role": "user", "content": "Hi"}], SamplingParams(json_schema=WEATHER, temperature=0))
        jsonschema.validate(json.loads(done.text), WEATHER)
        with pytest.raises(OptionError, match="regex"):
            engine.generate("a", SamplingParams(regex="[z-a]"))
    (tmp_path / "schema.json").write_text(json.dumps(WEATHER), encoding="utf-16")
    for options in (["--json-schema", str(tmp_path / "schema.json")], ["--regex", "x{4}"], ["--choice", "only"]):
        assert main(["run", str(tiny_plan()), "-p", "Hi", *options]) == 0
    assert capsys.readouterr().out == f"{done.text}\nxxxx\nonly\n"


@pytest.fixture(scope="module")
def roomy_server(agent_plan, tmp_path_factory):
    """With no tools in its template. The instructions for them would fill most of the tiny plan's context."""
    template = tmp_path_factory.mktemp("template") / "plain.jinja"
    template.write_text(json.loads(tiny.tokenizer_files()["tokenizer_config.json"])["chat_template"])
    with Server(agent_plan, "--chat-template", template) as running:
        yield running


@pytest.mark.parametrize("seed", range(6))
def test_a_required_call_is_valid_and_the_same_streamed(roomy_server, seed):
    server = roomy_server
    options = {
        "tools": TOOLS,
        "tool_choice": "required",
        "seed": seed,
        "max_tokens": 2000,
        "parallel_tool_calls": seed > 1,
    }
    (choice,) = server.chat(**options).choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert choice.finish_reason == "tool_calls" and choice.message.content is None and (seed > 1 or len(calls) == 1)
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), {"weather": WEATHER, "time": {"const": {}}}[name])
    messages = [{"role": "user", "content": "Hi"}]
    with server.client.chat.completions.stream(model="any", messages=messages, **options) as stream:
        streamed = stream.get_final_completion().choices[0].message.tool_calls
    assert [(call.function.name, call.function.arguments) for call in streamed] == calls


def test_a_named_tool_is_called_once_and_its_result_reaches_the_prompt(roomy_server):
    server = roomy_server
    message = (
        server.chat(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}}, max_tokens=99)
        .choices[0]
        .message
    )
    assert [call.function.name for call in message.tool_calls] == ["time"]

    def prompt_tokens(result):
        answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}
        return server.chat(
            messages=[{"role": "user", "content": "Hi"}, message, answer], tools=TOOLS
        ).usage.prompt_tokens

    assert prompt_tokens("half past noon") - prompt_tokens("noon") == len("half past ")


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_a_model_that_calls_nothing_just_talks(roomy_server, choice):
    (reply,) = roomy_server.chat(tools=TOOLS, tool_choice=choice).choices
    assert reply.message.content and not reply.message.tool_calls and reply.finish_reason == "length"


def test_thinking_is_split_off(server):
    forced = {"structured_outputs": {"choice": ["<think>\nhmm</think>Yes"]}}
    message = server.chat(extra_body=forced, max_tokens=99).choices[0].message
    assert (message.reasoning_content, message.content) == ("hmm", "Yes")
    deltas = [chunk.choices[0].delta for chunk in server.chat(extra_body=forced, max_tokens=99, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "hmm"
    assert "".join(delta.content or "" for delta in deltas) == "Yes"
