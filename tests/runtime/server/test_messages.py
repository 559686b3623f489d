"""`/v1/messages`, through the official client and against its types, with a scripted model."""

import itertools

import anthropic
import msgspec
import pydantic
import pytest
import scripted
from anthropic.types import ErrorResponse, Message, MessageTokensCount, ModelInfo, RawMessageStreamEvent
from scripted import call, say
from serving import FATAL_TOKEN, RIGGED, Server
from wire import events, strictly

from precast.runtime.api.messages.job import _read_input

PATH = "/v1/messages"
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"name": "weather", "input_schema": WEATHER}, {"name": "time", "input_schema": {"type": "object"}}]
THOUGHT = "<think>\nLook.\n</think>\n\n"
BOTH = f"{THOUGHT}One moment." + call("weather", '{"city": "Évora"}') + "\n" + call("time", "{}")
ADAPTIVE = {"type": "adaptive"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def client_of(server, key="none"):
    return anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key=key, max_retries=0, timeout=120)


def user(text):
    return {"role": "user", "content": say(text)}


def request(text, **fields):
    return {"model": "any", "max_tokens": 300, "messages": [user(text)], **fields}


def reply(server, text, **fields):
    status, message = server.call(PATH, request(text, **fields))
    assert status == 200, message
    return strictly(Message, message)


def count(server, **fields):
    return strictly(MessageTokensCount, server.call(f"{PATH}/count_tokens", fields)[1]).input_tokens


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_an_agent_finishes_a_round_trip_and_finds_its_first_turn_in_the_cache(agent_server, streamed, display):
    def turn(messages):
        system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        options = request("", messages=messages, system=system, tools=TOOLS, thinking={**ADAPTIVE, "display": display})
        options["metadata"] = {"user_id": f"{streamed} {display}"}
        if not streamed:
            return client_of(agent_server).messages.create(**options)
        with client_of(agent_server).messages.stream(**options) as running:
            return running.get_final_message()

    first = turn([user(BOTH)])
    thought, text, *calls = first.content
    assert thought.signature and thought.thinking == ("" if display == "omitted" else "Look.")
    assert (text.text, first.stop_reason, first.usage.cache_read_input_tokens) == ("One moment.", "tool_use", 0)
    assert [(x.name, x.input) for x in calls] == [("weather", {"city": "Évora"}), ("time", {})]
    results = [{"type": "tool_result", "tool_use_id": x.id, "content": say("Sunny.")} for x in calls]
    second = turn([user(BOTH), {"role": "assistant", "content": first.content}, {"role": "user", "content": results}])
    assert (second.content[0].text, second.stop_reason) == ("Sunny.", "end_turn")
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.output_tokens - 18


@pytest.mark.parametrize("streamed", [False, True])
def test_the_clients_tool_runner_goes_on_without_a_thread_on_the_server(agent_server, streamed):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The forecast."""
        return say(f"Sunny in {city}.")

    options = request(call("weather", '{"city": "Faro"}'), tools=[weather], stream=streamed, max_iterations=3)
    runner = client_of(agent_server).beta.messages.tool_runner(**options)
    assert runner.until_done().content[0].text == "Sunny in Faro."


def test_a_stream_has_every_event_in_order(agent_server):
    body = request(BOTH, tools=TOOLS, thinking=ADAPTIVE)
    found = [strictly(RawMessageStreamEvent, event) for event in events(agent_server, PATH, body)]
    steps = [(x.delta.type if x.type == "content_block_delta" else x.type, getattr(x, "index", None)) for x in found]
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"], ["input_json_delta"]]
    blocks = [(x, i) for i, own in enumerate(deltas) for x in ("content_block_start", *own, "content_block_stop")]
    ending = [("message_delta", None), ("message_stop", None)]
    assert [step for step, _ in itertools.groupby(steps)] == [("message_start", None), *blocks, *ending]
    whole = reply(agent_server, BOTH, tools=TOOLS, thinking=ADAPTIVE)
    assert (found[0].message.content, found[-2].usage.output_tokens) == ([], whole.usage.output_tokens)


def test_the_count_is_that_of_the_prompt_whether_or_not_it_was_cached(agent_server):
    fields = {"system": "Count.", "tools": TOOLS, "messages": [user("a")]}
    usages = [reply(agent_server, "a", **fields).usage for _ in range(2)]
    counted = client_of(agent_server).messages.count_tokens(model="any", **fields).input_tokens
    assert [x.input_tokens + x.cache_read_input_tokens for x in usages] == [counted] * 2
    assert usages[1].input_tokens <= 16


def test_a_history_gives_the_prompt_of_the_same_chat(agent_server):
    use = {"type": "tool_use", "id": "a", "name": "time", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "No"}], "is_error": True}
    said = [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Wait."}, use]
    turns = [("user", "a"), ("user", "b"), ("assistant", said), ("user", [result, {"type": "text", "text": "Go on"}])]
    chat = [
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "a", "function": {"name": "time"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: No"},
        {"role": "user", "content": "Go on"},
    ]
    expected = agent_server.call("/tokenize", {"messages": chat})[1]["count"]
    assert count(agent_server, messages=[{"role": role, "content": x} for role, x in turns]) == expected


def test_a_tools_examples_are_shown_to_the_model(agent_server):
    tools = [TOOLS[0], {**TOOLS[0], "input_examples": [{"city": "Faro"}]}]
    plain, shown = (count(agent_server, messages=[user("")], tools=[tool]) for tool in tools)
    assert shown > plain + len('{"city": "Faro"}')


@pytest.mark.parametrize(
    ("fields", "length"),
    [
        ({}, 0),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, 0),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, 7),
        ({"thinking": ADAPTIVE}, 280),
        ({"thinking": ADAPTIVE, "output_config": {"effort": "minimal"}}, 256),
    ],
)
def test_the_model_thinks_only_as_much_as_it_is_asked_to(agent_server, fields, length):
    first = reply(agent_server, "<think>" + "a" * 280 + "</think>Yes", **fields).content[0]
    assert len(getattr(first, "thinking", "")) == length and (first.type == "text") == (length == 0)


@pytest.mark.parametrize(
    ("choice", "text", "names"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, f"{call('time', '{}')}\n{call('time', '{}')}", ["time"]),
        ({"type": "tool", "name": "time"}, call("weather", "{}"), ["time"]),
        ({"type": "none"}, call("time", "{}"), []),
    ],
)
def test_tool_choice_decides_the_calls(agent_server, choice, text, names):
    content = reply(agent_server, text, tools=TOOLS, tool_choice=choice, seed=1).content
    assert [block.name for block in content if block.type == "tool_use"] == names


def test_any_tool_leaves_no_way_to_answer_in_text(agent_server):
    content = reply(agent_server, "No", tools=TOOLS, tool_choice={"type": "any"}, seed=1).content
    assert {block.type for block in content} == {"tool_use"}


def test_an_output_format_holds_the_answer(agent_server):
    class Forecast(pydantic.BaseModel):
        sunny: bool

    parsed = client_of(agent_server).messages.parse(**request('{"rainy": true}'), output_format=Forecast)
    assert parsed.parsed_output == Forecast(sunny=True)


def test_each_way_of_ending_has_its_stop_reason(agent_server):
    stopped = reply(agent_server, "one, two; three", stop_sequences=["three", ";"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one, two", "stop_sequence", ";")
    cut = reply(agent_server, call("weather", '{"city": "Lisbon"}'), tools=TOOLS, max_tokens=58)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    warmed = reply(agent_server, "a", max_tokens=0)
    assert (warmed.stop_reason, warmed.content) == ("max_tokens", [])


def test_a_final_message_from_the_assistant_is_continued(agent_server):
    messages = [user(" two"), {"role": "assistant", "content": "one"}]
    assert reply(agent_server, "", messages=messages).content[0].text == " two"
    assert count(agent_server, messages=messages) == count(agent_server, messages=messages[:1]) + len("one")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"name": "time"}]}, "tools[0].input_schema"),
        ({"tools": [{**TOOLS[0], "allowed_callers": ["code_execution_20250825"]}]}, "tools[0].allowed_callers"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0] is of type image"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}]}
                ]
            },
            "messages[0].content[0].content[0] is of type image",
        ),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"system": [{"type": "document"}]}, "system[0] is of type document"),
        ({"max_tokens": None}, "max_tokens"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"system": "a" * 17000}, "prompt is too long"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(agent_server, fields, named):
    status, body = agent_server.call(PATH, request("Hi", **fields))
    error = strictly(ErrorResponse, body).error
    assert (status, error.type) == (400, "invalid_request_error") and named in error.message


def test_the_key_is_checked_and_every_refusal_is_in_the_clients_shape(agent_plan):
    with Server(agent_plan, "--api-key", "sesame", "--kv-cache-tokens", 128, command=scripted.COMMAND) as server:
        client, stranger = client_of(server, "sesame"), client_of(server, "wrong")
        (model,) = client.models.list()
        assert strictly(ModelInfo, client.get("/v1/models/any", cast_to=object)) == model
        ample = client.messages.create(**request("a" * 35, max_tokens=64000))
        assert ample.stop_reason == "model_context_window_exceeded" and ample._request_id
        for kind, action in [
            ("authentication_error", lambda: stranger.messages.create(**request("a"))),
            ("authentication_error", stranger.models.list),
            ("not_found_error", client.messages.batches.list),
        ]:
            with pytest.raises(anthropic.APIStatusError) as caught:
                action()
            assert strictly(ErrorResponse, caught.value.body).error.type == kind


def test_a_failure_ends_the_stream_with_an_error(agent_plan):
    always = RIGGED.replace(f"{FATAL_TOKEN} in firsts", "True")
    with Server(agent_plan, command=(*scripted.COMMAND[:2], always)) as server:
        with pytest.raises(anthropic.APIStatusError) as caught:
            list(client_of(server).messages.create(**request("a"), stream=True))
        assert (caught.value.status_code, strictly(ErrorResponse, caught.value.body).error.type) == (200, "api_error")
        assert server.call(PATH, request("a"))[1]["error"]["type"] == "overloaded_error"


def test_a_number_that_no_client_could_read_arrives_as_it_was_written(agent_server):
    (used,) = reply(agent_server, call("time", f'{{"a": 1e999, "b": {2**70}}}'), tools=TOOLS).content
    assert used.input == {"a": "1e999", "b": 2**70}
    for digits in ("7" * 4299, "7" * 4301, "-" + "7" * 4300):  # too many tokens to have the model write them
        sent = msgspec.json.encode(_read_input(f'{{"a": {digits}}}'))
        assert str(msgspec.json.decode(sent)["a"]) == digits
