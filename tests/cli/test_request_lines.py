"""`run --input` answers a server's request in kind."""

import json

import pytest
import scripted
from anthropic.types import Message
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from scripted import call, say

from precast.cli.main import main

TOOLS = [{"type": "function", "function": {"name": "time"}}]


def chat(text, **fields):
    return {"model": "any", "messages": [{"role": "user", "content": say(text)}], **fields}


def batch(custom_id, body, url="/v1/chat/completions"):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


@pytest.fixture
def run(agent_plan, tmp_path, monkeypatch):
    scripted.install(monkeypatch.setattr)

    def run(lines, *options):
        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_text("".join(json.dumps(line) + "\n" for line in lines))
        code = main(["run", str(agent_plan), "--input", str(source), "--output", str(output), *options])
        return code, [json.loads(line) for line in output.read_text().splitlines()]

    return run


def test_a_bare_request_gets_its_response_and_a_prompt_its_record(run):
    lines = [
        chat(call("time", "{}"), tools=TOOLS, n=2, stream=True, id="mine"),
        {"model": "any", "prompt": [say("a"), say("b")]},
        {"prompt": say("c"), "model": "a column", "label": 1},
        {"prompt": say("d"), "user": "a column"},
    ]
    code, (called, completed, *plain) = run(lines)
    choices = ChatCompletion.model_validate(called).choices
    assert [x.message.tool_calls[0].function.name for x in choices] == ["time"] * 2 and called["input_id"] == "mine"
    assert [choice.text for choice in Completion.model_validate(completed).choices] == ["a", "b"]
    assert [x["text"] for x in plain] == ["c", "d"] and plain[0]["model"] == "a column" and code == 0


def test_the_batch_format_is_answered_line_for_line_and_resumes(run):
    lines = [
        batch("good", chat("Hello")),
        batch("bad", chat("", temperature=-1)),
        batch("lost", chat(""), "/chat/completions"),
        batch("count", {"prompt": "ab"}, "/tokenize"),
    ]
    code, records = run(lines)
    found = [(x["custom_id"], x["response"]["status_code"], bool(x["error"])) for x in records]
    assert code == 2 and found == [("good", 200, False), ("bad", 400, True), ("lost", 404, True), ("count", 200, False)]
    assert ChatCompletion.model_validate(records[0]["response"]["body"]).choices[0].message.content == "Hello"
    assert records[1]["response"]["body"]["error"]["param"] == "temperature"
    lines[1:3] = [batch("bad", chat("Mended"))] * 2
    code, again = run(lines)
    assert code == 0 and again[0] == records[0] and not again[1]["error"]


def test_tools_are_never_carried_as_a_field_of_the_users(run):
    code, (record,) = run([{"messages": chat("")["messages"], "tools": TOOLS, "label": 1}])
    assert code == 2 and record["error"]["param"] == "label"


def test_the_commands_options_fill_what_a_request_leaves_open(run):
    _, (short, own) = run([chat("abcdef"), chat("abcdef", max_tokens=4)], "--max-tokens", "2", "--system", "Be brief.")
    assert [x["choices"][0]["message"]["content"] for x in (short, own)] == ["ab", "abcd"]
    assert short["usage"]["prompt_tokens"] > len("Be brief.system" + say("abcdef") + "<|turn|>" * 3)


def test_responses_and_messages_are_answered_in_kind(run):
    response = {"input": say("a"), "instructions": "Be brief."}
    message = chat(call("time", "{}"), max_tokens=99, tools=[{"name": "time", "input_schema": {}}])
    lines = [response, message, batch("r", response, "/v1/responses"), batch("m", message, "/v1/messages")]
    code, records = run(lines)
    bodies = records[:2] + [record["response"]["body"] for record in records[2:]]
    assert [Response.model_validate(body).output_text for body in bodies[::2]] == ["a", "a"]
    assert [Message.model_validate(body).content[0].name for body in bodies[1::2]] == ["time", "time"]
    assert code == 0 and not records[0]["store"]


def test_a_bad_line_gets_the_error_of_its_own_api(run):
    lines = [
        chat("", max_tokens=9, system="Be brief.", temperature=-1),
        chat("", max_tokens=9, thinking={"type": "adaptive"}, label=1),
        {"input": "a", "previous_response_id": "resp_0"},
    ]
    code, (hot, labelled, continued) = run(lines)
    assert code == 2 and hot["type"] == "error" and "temperature" in hot["error"]["message"]
    assert "label" in labelled["error"]["message"] and continued["error"]["param"] == "previous_response_id"


def test_what_a_column_holds_never_turns_a_prompt_into_a_request(run):
    columns = [{"tags": []}, {"tags": ["a"]}, {"notes": {}}, {"priority": 0}, {"priority": 1}, {"tools": []}]
    columns += [{"model": "a column", "tags": tags} for tags in ([], ["a"])]
    code, records = run([{"prompt": say("a"), **own} for own in columns])
    assert code == 0 and len({record["prompt_tokens"] for record in records}) == 1
    assert all(record.items() >= {"text": "a", **own}.items() for record, own in zip(records, columns, strict=True))


def test_a_request_with_a_bad_value_is_refused_and_not_run_without_it(run):
    code, records = run([chat("", n=65), chat("", best_of=2), chat("", functions=[{"name": "time"}])])
    assert (code, [record["error"]["param"] for record in records]) == (2, ["n", "best_of", "functions"])


def test_a_request_may_turn_off_what_the_commands_options_turn_on(run):
    _, records = run([chat("abc"), chat("abc", stop=[])], "--stop", "b")
    assert [record["choices"][0]["message"]["content"] for record in records] == ["a", "abc"]


def test_a_reply_that_cannot_be_written_spoils_no_other(run):
    tools = [{"name": "f", "input_schema": {"properties": {"a": {}}}}]
    deep = chat(call("f", '{"a": %s}' % ("[" * 1000 + "]" * 1000)), max_tokens=2100, tools=tools)
    code, (failed, answered) = run([deep, chat("a")])
    assert code == 2 and "could not be read" in failed["error"]["message"] and answered["choices"]
