"""An agent's requests to `/v1/chat/completions`, through the official client, with a scripted model."""

import json

import openai
import pytest
from scripted import call, say

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
BOTH = (
    "<think>\nLook.\n</think>\n\nOne moment."
    + call("weather", '{"days": 2, "city": "Évora"}')
    + "\n"
    + call("time", "{}")
)


def user(text):
    return {"role": "user", "content": say(text)}


def message_for(server, text, **options):
    return server.chat(say(text), **{"max_tokens": 300, **options}).choices[0].message


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_trip_under_auto_finds_its_first_turn_in_the_prefix_cache(agent_server, stream):
    def turn(messages):
        options = {"model": "any", "messages": messages, "tools": TOOLS, "user": str(stream)}
        if not stream:
            return agent_server.client.chat.completions.create(**options)
        with agent_server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    first = turn([user(BOTH)])
    message = first.choices[0].message
    assert (first.choices[0].finish_reason, message.reasoning_content) == ("tool_calls", "Look.")
    assert message.content == "One moment." and len({x.id for x in message.tool_calls}) == 2
    calls = [(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls]
    assert calls == [("weather", {"city": "Évora", "days": 2}), ("time", {})]
    results = [{"role": "tool", "tool_call_id": x.id, "content": say("Sunny.")} for x in message.tool_calls]
    second = turn([user(BOTH), message.model_dump(), *results])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Sunny.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= 0.9 * first.usage.total_tokens


def test_allowed_tools_narrows_the_calls_and_not_the_prompt(agent_server):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    options = {"tools": TOOLS, "max_tokens": 300, "parallel_tool_calls": False}
    free, held = (agent_server.chat(say(call("weather", "{}")), tool_choice=x, **options) for x in ("auto", allowed))
    assert [x.choices[0].message.tool_calls[0].function.name for x in (free, held)] == ["weather", "time"]
    assert free.usage.prompt_tokens == held.usage.prompt_tokens


def test_a_call_that_was_cut_short_can_be_sent_back(agent_server):
    (cut,) = agent_server.chat(say(call("weather", '{"city": "Lisbon"}')), tools=TOOLS, max_tokens=58).choices
    assert cut.finish_reason == "length" and cut.message.tool_calls[0].function.arguments.startswith('{"city": "L')
    messages = [user(""), cut.message.model_dump(), user("Again?")]
    assert agent_server.chat(messages=messages, tools=TOOLS).choices[0].message.content == "Again?"


def test_effort_and_a_budget_bound_the_thought(agent_server):
    thought = "<think>" + "a" * 400 + "</think>Yes"
    lengths = [
        len(getattr(message_for(agent_server, thought, max_tokens=500, extra_body=fields), "reasoning_content", ""))
        for fields in ({}, {"reasoning_effort": "minimal"}, {"thinking_budget": 7}, {"reasoning_effort": "none"})
    ]
    assert lengths == [400, 256, 7, 0]


def test_min_tokens_holds_off_the_end_and_stop_token_ids_bring_it(agent_server):
    def reply(**fields):
        done = agent_server.chat(say("abcabc"), max_tokens=30, extra_body=fields)
        return done.choices[0].message.content, done.usage.completion_tokens, done.choices[0].finish_reason

    assert reply() == ("abcabc", 7, "stop") and reply(min_tokens=9)[1:] == (10, "stop")
    assert reply(stop_token_ids=[ord("c")]) == ("ab", 3, "stop")
    assert reply(stop="b", min_tokens=3) == ("abca", 5, "stop")
    assert reply(min_tokens=20, structured_outputs={"choice": ["abc"]})[0] == "abc"


def test_a_final_message_is_continued(agent_server):
    messages = [user(" two"), {"role": "assistant", "content": "one"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert agent_server.chat(messages=messages, extra_body=fields).choices[0].message.content == " two"
    tokens = agent_server.call("/tokenize", {"messages": messages, **fields})[1]["tokens"]
    assert bytes(tokens[-13:]) == b"assistant\none"


def test_tokenize_counts_what_a_chat_with_tools_is_given(agent_server):
    counts = [agent_server.call("/tokenize", {"messages": [user("")], "tools": x})[1]["count"] for x in ([], TOOLS)]
    assert counts[0] < counts[1] == agent_server.chat(say(""), tools=TOOLS).usage.prompt_tokens


def test_a_schema_that_is_not_strict_skips_what_cannot_be_enforced(agent_server):
    schema = {"type": "object", "properties": {"to": {"type": "string", "pattern": "^(?!-)[a-z-]+$"}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": False}}
    assert message_for(agent_server, '{"to": "me"}', response_format=wanted).content == '{"to": "me"}'
    wanted["json_schema"]["strict"] = True
    with pytest.raises(openai.BadRequestError, match="response_format"):
        message_for(agent_server, "", response_format=wanted)


def test_fields_that_cannot_change_the_answer_are_ignored(agent_server):
    idle = {"stream_options": {"x": 1}, "functions": [], "verbosity": "medium", "cache_control": {"type": "ephemeral"}}
    tools = [{**TOOLS[1], "cache_control": {"type": "ephemeral"}}]
    assert message_for(agent_server, "Hi", tools=tools, extra_body=idle).content == "Hi"


def test_a_prompt_over_the_context_is_refused_in_the_words_that_frameworks_match(agent_server):
    with pytest.raises(openai.BadRequestError, match=r"prompt is too long: \d+ tokens > 16383 maximum") as caught:
        agent_server.chat("a" * 17000)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    ("path", "nearest"),
    [
        ("/chat/completions", "/v1/chat/completions"),
        ("/v1/v1/chat/completions", "/v1/chat/completions"),
        ("/v1/completion", "/v1/completions"),
        ("/v1/tokenize", "/tokenize"),
        ("/v1/responses/compact", "/v1/responses"),
    ],
)
def test_an_unknown_route_is_named_with_the_nearest(agent_server, path, nearest):
    status, body = agent_server.call(path, {})
    assert (status, body["error"]["message"]) == (404, f"There is no route POST {path}. The nearest is {nearest}.")
