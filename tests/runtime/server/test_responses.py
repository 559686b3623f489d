"""`/v1/responses`, through the official client and against its types, with a scripted model."""

import itertools
import json

import openai
import pydantic
import pytest
import scripted
from openai.types.responses import Response, ResponseStreamEvent
from scripted import call, say
from serving import FATAL_TOKEN, RIGGED, Server, wait_until
from wire import events, strictly

PATH = "/v1/responses"
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}, {"type": "function", "name": "time"}]
THOUGHT = "<think>\nLook.\n</think>\n\n"
BOTH = f"{THOUGHT}One moment." + call("weather", '{"city": "Évora"}') + "\n" + call("time", "{}")
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}


def respond(server, **body):
    status, response = server.call(PATH, body)
    assert status == 200, response
    return strictly(Response, response, extra=["store"])


def stream(server, **body):
    found = events(server, PATH, body)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return [strictly(ResponseStreamEvent, event, extra=["store", "bytes", "error"]) for event in found]


def user(text):
    return {"role": "user", "content": [{"type": "input_text", "text": say(text)}]}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("history", ["items", "previous_response_id", "references"])
def test_an_agent_finishes_a_round_trip_and_finds_its_first_turn_in_the_cache(agent_server, streamed, history):
    def turn(**options):
        options |= {"model": "any", "instructions": "Be brief.", "tools": TOOLS, "user": f"{streamed} {history}"}
        if not streamed:
            return agent_server.client.responses.create(**options)
        with agent_server.client.responses.stream(**options) as running:
            return running.get_final_response()

    first = turn(input=say(BOTH))
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Look.", "One moment.", "completed")
    assert [(x.name, json.loads(x.arguments)) for x in calls] == [("weather", {"city": "Évora"}), ("time", {})]
    results = [{"type": "function_call_output", "call_id": x.call_id, "output": say("Sunny.")} for x in calls]
    if history == "previous_response_id":
        second = turn(input=results, previous_response_id=first.id)
    else:
        earlier = [
            x.model_dump() if history == "items" else {"type": "item_reference", "id": x.id} for x in first.output
        ]
        second = turn(input=[user(BOTH), *earlier, *results])
    assert second.output_text == "Sunny." and first.usage.input_tokens_details.cached_tokens == 0
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - 18


def test_a_stream_has_every_event_in_order_and_adds_up_to_the_whole_response(agent_server):
    found = stream(agent_server, input=say(BOTH), tools=TOOLS)
    names = [name for name, _ in itertools.groupby(event.type.removeprefix("response.") for event in found)]
    item = "output_item.added {} output_item.done "
    part = item.format("content_part.added {0}.delta {0}.done content_part.done")
    called = item.format("function_call_arguments.delta function_call_arguments.done")
    middle = part.format("reasoning_text") + part.format("output_text") + 2 * called
    assert names == f"created in_progress {middle} completed".split()
    final = found[-1].response
    assert [event.item for event in found if event.type == "response.output_item.done"] == final.output
    deltas = ["".join(x.delta for x in found if x.type.endswith("delta") and x.item_id == y.id) for y in final.output]
    assert deltas == ["Look.", "One moment.", '{"city": "Évora"}', "{}"]
    ids = {"output": {"__all__": {"id", "call_id"}}, "usage": {"input_tokens_details"}}
    ids |= dict.fromkeys(["id", "created_at", "completed_at"], True)
    whole = respond(agent_server, input=say(BOTH), tools=TOOLS)
    assert whole.model_dump(exclude=ids) == final.model_dump(exclude=ids)
    assert whole.usage.output_tokens_details.reasoning_tokens == len("<think>\nLook.")


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content", "id"])
def test_a_thought_goes_back_in_by_whichever_field_a_client_keeps(agent_server, kept):
    options = {
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"} if kept == "summary" else {},
    }
    thought, answer = stream(agent_server, input=say(f"{THOUGHT}Yes"), **options)[-1].response.output
    items = [{"type": "reasoning", kept: thought.model_dump()[kept]}, {"type": "reasoning", "encrypted_content": "x"}]
    sizes = [
        respond(agent_server, input=[user(""), x, answer.model_dump(), user("")]).usage.input_tokens for x in items
    ]
    assert sizes[0] - sizes[1] == len(THOUGHT)


def test_effort_bounds_the_thought(agent_server):
    thought = say("<think>" + "a" * 300 + "</think>Yes")
    low, none = (
        respond(agent_server, input=thought, reasoning={"effort": x}, max_output_tokens=290)
        for x in ("minimal", "none")
    )
    assert len(low.output[0].content[0].text) == 256 and "reasoning" not in [item.type for item in none.output]


def test_instructions_come_first_and_are_not_carried_to_the_next_response(agent_server):
    plain, told = (respond(agent_server, input=say("a"), instructions=x) for x in (None, "Be brief."))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": say("a")}]
    assert told.usage.input_tokens == agent_server.call("/tokenize", {"messages": messages})[1]["count"]
    later = [respond(agent_server, input=say("b"), previous_response_id=x.id) for x in (plain, told)]
    assert later[0].usage.input_tokens == later[1].usage.input_tokens > plain.usage.total_tokens


def test_a_text_format_holds_the_answer(agent_server):
    class Forecast(pydantic.BaseModel):
        sunny: bool

    parsed = agent_server.client.responses.parse(model="any", input=say('{"rainy": true}'), text_format=Forecast)
    assert parsed.output_parsed == Forecast(sunny=True)
    wanted = {"format": {"type": "json_object"}}
    assert respond(agent_server, input=say('{"a": 1} and more'), text=wanted).output_text == '{"a": 1}'


@pytest.mark.parametrize(
    "choice", [{"type": "function", "name": "time"}, {"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]}]
)
def test_tool_choice_narrows_the_calls(agent_server, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 200}
    assert [item.name for item in respond(agent_server, input=say(call("weather", "{}")), **options).output] == ["time"]


def test_a_response_that_is_cut_short_is_incomplete_and_can_be_continued(agent_server):
    last = stream(agent_server, input=say(call("weather", '{"city": "Lisbon"}')), tools=TOOLS, max_output_tokens=58)[-1]
    cut = last.response
    assert (last.type, cut.status, cut.output[0].status) == ("response.incomplete", "incomplete", "incomplete")
    assert (cut.incomplete_details.reason, cut.usage.output_tokens) == ("max_output_tokens", 58)
    assert respond(agent_server, input=say("Again"), previous_response_id=cut.id, tools=TOOLS).output_text == "Again"


def test_an_empty_answer_is_still_a_message(agent_server):
    (message,) = stream(agent_server, input=say(""))[-1].response.output
    assert (message.content[0].text, message.status) == ("", "completed")


def test_a_response_that_is_cut_before_any_output_is_still_a_turn(agent_server):
    cut = stream(agent_server, input=say(call("time", "{}")), tools=TOOLS, max_output_tokens=14)[-1].response
    assert [(x.type, x.status, x.content[0].text) for x in cut.output] == [("message", "incomplete", "")]


def test_logprobs_are_those_of_the_answers_own_tokens(agent_server):
    options = {"input": say(f"{THOUGHT}É so." + call("time", "{}")), "tools": TOOLS, **LOGPROBS}
    entries = respond(agent_server, **options).output[1].content[0].logprobs
    assert bytes(x.bytes[0] for x in entries).decode() == "É so." and {len(x.top_logprobs) for x in entries} == {2}
    deltas = [event for event in stream(agent_server, **options) if event.type == "response.output_text.delta"]
    assert [x.token for event in deltas for x in event.logprobs] == [x.token for x in entries]


def test_a_stream_may_hold_no_more_logprobs_than_a_whole_reply(agent_server):
    status, body = agent_server.call(
        PATH, {"input": "a", "stream": True, "top_logprobs": 20, "max_output_tokens": 16000}
    )
    assert status == 400 and "262,144" in body["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "web_search"),
        ({"tools": [{**TOOLS[0], "defer_loading": True}]}, "tools[0].defer_loading", "defer_loading"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]", "input_image"),
        ({"input": [{"type": "function_call_output", "output": [IMAGE]}]}, "input[0].output[0]", "input_image"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, "input[0]", "web_search_call"),
        ({"input": [{"type": ["message"]}]}, "input[0]", "message"),
        ({"input": [{"type": "function_call", "name": "a", "call_id": "b"}]}, "input[0].arguments", "arguments"),
        ({"input": [{"id": "msg_0_0"}]}, "input[0]", "msg_0_0"),
        ({"input": [{"type": "reasoning", "encrypted_content": "precast:?"}]}, "input[0].encrypted_content", "damaged"),
        ({"input": []}, "input", "empty"),
        ({"input": "a" * 17000}, "input", "prompt is too long"),
        ({"input": "a" * 17000, "truncation": "auto"}, "truncation", "truncation is not supported"),
        ({"background": True}, "background", "background"),
        ({"conversation": "conv_1"}, "conversation", "conversation"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "pro"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(agent_server, fields, param, named):
    status, body = agent_server.call(PATH, {"input": "Hi", **fields})
    assert (status, body["error"]["param"]) == (400, param) and named in body["error"]["message"]


def test_fields_that_cannot_change_the_answer_are_ignored(agent_server):
    idle = {"background": False, "truncation": "auto", "max_tool_calls": 1, "prompt_cache_key": "a", "prompt": None}
    response = respond(agent_server, input=say("Hi"), include=["file_search_call.results"], metadata={"a": "b"}, **idle)
    assert (response.output_text, response.metadata) == ("Hi", {"a": "b"})


def test_verbosity_reaches_the_template(agent_plan, tmp_path):
    """openai-agents sends it by default."""
    (template := tmp_path / "template.jinja").write_text("{{ verbosity }}{{ messages[-1].content }}")
    with Server(agent_plan, "--chat-template", template) as server:
        sizes = [respond(server, input="a", max_output_tokens=1, text={"verbosity": x}).usage for x in (None, "low")]
        chat = server.chat("a", verbosity="low").usage
    assert chat.prompt_tokens == sizes[1].input_tokens == sizes[0].input_tokens + len("low")


def test_a_stored_response_belongs_to_its_key_until_it_is_deleted(agent_plan):
    with Server(agent_plan, "--api-key", "one", "--api-key", "two", key="one", command=scripted.COMMAND) as server:
        own, other = server.client.responses, server.client.with_options(api_key="two").responses

        def assert_unknown(responses, response):
            for action in (responses.retrieve, responses.delete):
                with pytest.raises(openai.NotFoundError):
                    action(response.id)
            for fields in ({"previous_response_id": response.id}, {"input": [{"id": response.output[0].id}]}):
                with pytest.raises(openai.BadRequestError, match="not found") as caught:
                    responses.create(model="any", **fields)
                assert caught.value.code == ("item_not_found" if "input" in fields else "previous_response_not_found")

        first = own.create(model="any", input=say("a"))
        second = own.create(model="any", input=say("b"), previous_response_id=first.id)
        assert_unknown(other, first)
        assert_unknown(own, own.create(model="any", input=say("a"), store=False))
        assert own.retrieve(first.id) == first
        own.delete(first.id)
        assert_unknown(own, first)
        with pytest.raises(openai.BadRequestError, match=first.id):  # and never a reply to half of the history
            own.create(model="any", input="c", previous_response_id=second.id)


def test_references_cannot_multiply_a_stored_item_without_limit(agent_server):
    item = respond(agent_server, input=say("a" * 40), **LOGPROBS).output[0]
    status, body = agent_server.call(PATH, {"input": [{"id": item.id}] * 4000})
    assert status == 400 and "16 MiB of stored responses" in body["error"]["message"]


def test_a_failure_ends_the_stream_with_an_error(agent_plan):
    always = RIGGED.replace(f"{FATAL_TOKEN} in firsts", "True")
    with Server(agent_plan, command=(*scripted.COMMAND[:2], always)) as server:
        found = stream(server, input="Hi")
    assert [x.type for x in found] == ["response.created", "response.in_progress", "error", "response.failed"]
    assert found[2].error["message"] == found[2].message == found[3].response.error.message


def test_the_log_does_not_hold_the_id_that_fetches_a_response(agent_server):
    answer = agent_server.send(PATH, {"input": say("Hi")}).getresponse()
    stored = json.load(answer)["id"].removeprefix("resp_")
    wait_until(lambda: answer.headers["x-request-id"] in agent_server.log)
    assert stored not in agent_server.log
