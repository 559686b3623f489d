"""The official client against a real server process."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tiny
from oracles import log_softmax

from precast.runtime import Engine, SamplingParams


@pytest.fixture(scope="module")
def engine(tiny_plan):
    with Engine(tiny_plan()) as opened:
        yield opened


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"top_p": 0.3, "presence_penalty": 2, "frequency_penalty": -1},
        {"logit_bias": {65: 5, 66: 5}, "stop": ["AB"]},
    ],
)
def test_a_chat_is_what_the_engine_says_streamed_or_not(server, engine, options):
    expected = engine.chat(tiny.CONVERSATION, SamplingParams(max_tokens=12, seed=1, **options))
    reply = server.chat(messages=tiny.CONVERSATION, **options)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    *chunks, last = server.chat(
        messages=tiny.CONVERSATION, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        expected.finish_reason,
    )
    assert (last.choices, last.usage.completion_tokens) == ([], len(expected.token_ids))
    assert last.usage.prompt_tokens_details.cached_tokens == (expected.prompt_tokens - 1) // 16 * 16 > 0


def test_prompts_times_n_come_back_in_order_each_with_its_seed(server, engine):
    for prompts in (["one", "two"], [[5, 6], [7]]):
        each = [SamplingParams(max_tokens=12, seed=seed, ignore_eos=True) for seed in (1, 2, 1, 2)]
        expected = engine.generate([prompts[0], prompts[0], prompts[1], prompts[1]], each)
        reply = server.complete(prompts, n=2)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(x.text for x in expected))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            sum(x.prompt_tokens for x in expected[::2]),
            48,
        )
        texts = [""] * 4
        for chunk in server.complete(prompts, n=2, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert texts == [x.text for x in expected]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_even_when_it_is_cached(server, engine, max_tokens):
    prompt = list(b"a prompt that is longer than one page")
    rows = log_softmax(engine.logits(prompt))
    for _ in range(2):
        (choice,) = server.complete(prompt, echo=True, logprobs=2, max_tokens=max_tokens).choices
        scores = choice.logprobs
        assert choice.text.startswith(bytes(prompt).decode()) and len(scores.tokens) == len(prompt) + max_tokens
        assert scores.token_logprobs[0] is None and scores.text_offset[: len(prompt)] == list(range(len(prompt)))
        np.testing.assert_allclose(
            scores.token_logprobs[1 : len(prompt)], rows[range(len(prompt) - 1), prompt[1:]], atol=1e-5
        )
        assert max(scores.top_logprobs[5].values()) == pytest.approx(rows[4].max(), abs=1e-5)


def test_chat_logprobs_cover_every_token_streamed_or_not(server, engine):
    expected = engine.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=12, seed=1, logprobs=3))
    entries = server.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [(x.bytes, x.logprob) for x in entries] == [([x.token_id], x.logprob) for x in expected.logprobs]
    assert [other.logprob for other in entries[0].top_logprobs] == list(expected.logprobs[0].top.values())
    chunks = server.chat(logprobs=True, top_logprobs=3, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


def test_text_parts_are_kept_in_every_role_and_the_newer_limit_holds(server):
    roles, parts = ["developer", "user", "assistant", "user"], [{"type": "text", "text": text} for text in "ab"]
    listed = server.chat(messages=[{"role": role, "content": parts} for role in roles], max_completion_tokens=5)
    plain = server.chat(messages=[{"role": role, "content": "a\nb"} for role in ["system", *roles[1:]]], max_tokens=5)
    assert listed.choices == plain.choices and listed.usage.completion_tokens == 5


def test_what_load_testers_send_is_accepted(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "Hi", "stop": None, "logprobs": None, "repetition_penalty": 1.0, "best_of": 1, "user": "me"}
    sent = server.send("/v1/completions", {**body, "ignore_eos": True, "stream": True, "stream_options": options})
    *events, done, rest = sent.getresponse().read().decode().split("\n\n")
    counts = [json.loads(event.removeprefix("data: "))["usage"]["completion_tokens"] for event in events]
    assert (done, rest, counts[-1]) == ("data: [DONE]", "", 16) and counts == sorted(counts)


def test_the_small_routes(server, engine):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
    assert server.call("/health") == (200, {"status": "ok"})
    assert server.call("/tokenize", {"prompt": "é"})[1]["tokens"] == [256, 195, 169]
    assert server.call("/detokenize", {"tokens": [256, 195, 169]})[1] == {"prompt": "<s>é"}
    assert (
        server.call("/tokenize", {"messages": tiny.CONVERSATION})[1]["count"]
        == engine.chat(tiny.CONVERSATION).prompt_tokens
    )
    assert [server.call(path)[0] for path in ("/v1/nothing", "/v1/completions")] == [404, 405]


def test_metrics_count_what_was_served(server):
    names = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "time_to_first_token_seconds_count",
        "inter_token_latency_seconds_count",
    ]
    before = np.array([server.metric(name) for name in names])
    server.complete([1, 2, 3])
    assert ([server.metric(name) for name in names] - before).tolist() == [3, 12, 1, 11]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


TOOL = {"type": "function", "function": {"name": "f"}}
BAD_CHATS = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages[0].content"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"function": 5}]}]}, "messages[0].tool_calls"),
    ({"messages": [{"role": "user", "content": "a" * 1024}]}, "messages"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"top_p": 2}, "top_p"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"n": 65}, "n"),
    ({"stop": [""]}, "stop[0]"),
    ({"logit_bias": {"259": 1}}, "logit_bias"),
    ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"top_logprobs": 3}, "top_logprobs"),
    ({"service_tier": "gold"}, "service_tier"),
    ({"best_of": 3}, "best_of"),
    ({"web_search_options": {}}, "web_search_options"),
    ({"guided_json": {}}, "guided_json"),
    ({"user": nested(200)}, "user"),
    ({"reasoning_effort": "utmost"}, "reasoning_effort"),
    ({"thinking_budget": -1}, "thinking_budget"),
    ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar"),
    ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
    ({"stop_token_ids": [259]}, "stop_token_ids"),
    ({"continue_final_message": True}, "continue_final_message"),
    ({"add_generation_prompt": False}, "add_generation_prompt"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ({"tools": [{"type": "function", "function": {"name": "f", "inputSchema": {"properties": {}}}}]}, "tools[0]"),
    ({"tools": [{"type": "function", "function": {"name": "f"}, "parameters": {"properties": {}}}]}, "tools[0]"),
    ({"tools": [TOOL], "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    (schema_format({"type": "integr"}), "response_format"),
    (schema_format({"type": "array", "uniqueItems": True}), "response_format"),
    (schema_format({"$ref": "#/nowhere"}), "response_format"),
    (schema_format({"type": "integer", "minimum": 5, "maximum": 1}), "response_format"),
    (schema_format(nested(70)), "response_format"),
    ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [TOOL, TOOL]}, "tools"),
    ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools"),
    (
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": 3}, "strict": True}}]},
        "tools",
    ),
]
BAD_COMPLETIONS = [({"prompt": prompt}, "prompt") for prompt in ([], [259], [1, "a"], ["a", 1], [[]], 5, ["a"] * 257)]


def test_bad_requests_name_their_field_and_others_never_notice(server):
    expected = server.complete(max_tokens=900).choices
    with ThreadPoolExecutor(1) as other:
        bystander = other.submit(server.complete, max_tokens=900)
        valid = {"messages": [{"role": "user", "content": "a"}]}
        for path, base, cases in (("chat/completions", valid, BAD_CHATS), ("completions", {}, BAD_COMPLETIONS)):
            for changes, field in cases:
                status, body = server.call(f"/v1/{path}", {**base, **changes})
                assert status == 400, changes
                assert (status, body["error"]["param"], body["error"]["type"]) == (400, field, "invalid_request_error")
        for content in (b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": ' + b"[" * 100000):
            status, body = server.call("/v1/completions", content)
            assert status == 400 and "JSON" in body["error"]["message"]
        assert bystander.result().choices == expected
    with pytest.raises(openai.BadRequestError, match="temperature"):
        server.chat(temperature=-1, stream=True)


def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_its_size(server):
    for body in (b" " * (5 << 20), iter([b" " * (1 << 20)] * 5)):
        assert server.call("/v1/completions", body)[0] == 413
