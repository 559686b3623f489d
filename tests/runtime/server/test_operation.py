import json
import signal
import socket

import openai
import pytest
from harness import precast
from serving import FATAL_TOKEN, HOLD_TOKEN, Server, wait_until


def wait_until_idle(server):
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_until(lambda: not any(map(server.metric, names)))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_work_stops_when_the_client_leaves(server, phase, stream):
    generated = server.metric("generation_tokens_total")
    blocker = server.hold(prompt=[HOLD_TOKEN] + [1] * 600) if phase == "queued" else None
    wait_until(lambda: not blocker or server.metric("num_requests_running"))
    leaver = server.hold(
        1 if phase == "decode" else 900, stream=stream, **({"echo": True, "logprobs": 0} if phase == "prefill" else {})
    )
    wait_until(lambda: server.metric("num_requests_waiting" if blocker else "num_requests_running"))
    wait_until(lambda: phase != "decode" or server.metric("generation_tokens_total") > generated)
    leaver.close()
    wait_until(lambda: not server.metric("num_requests_waiting"))
    if blocker:
        assert server.metric("num_requests_running") == 1
        blocker.close()
    wait_until_idle(server)
    assert server.metric("generation_tokens_total") - generated < (1 if phase == "prefill" else 20)


def test_a_request_joins_a_running_batch_and_a_full_queue_says_429(server):
    held = [server.hold(n=7)]
    wait_until(lambda: server.metric("num_requests_running") == 7)
    assert server.complete(max_tokens=2).usage.completion_tokens == 2
    held.append(server.hold())
    wait_until(lambda: server.metric("num_requests_running") == 8)
    with pytest.raises(openai.RateLimitError, match="queue of 8"):
        server.complete()
    assert server.call("/health")[0] == 200
    for connection in held:
        connection.close()
    wait_until_idle(server)


def test_a_priority_request_displaces_a_flex_one(server):
    preemptions, flex = server.metric("num_preemptions_total"), server.hold(600, service_tier="flex")
    wait_until(lambda: server.metric("num_requests_running"))
    assert server.chat("a" * 600, service_tier="priority").service_tier == "priority"
    assert server.metric("num_preemptions_total") == preemptions + 1
    flex.close()
    wait_until_idle(server)


def test_the_key_guards_the_model_and_the_log_keeps_no_text(tiny_plan):
    with Server(tiny_plan(), "--api-key", "sesame", key="sesame") as server:
        reply = server.chat("my private words")
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
        assert [server.call("/tokenize", {"prompt": "a"})[0], server.call("/health")[0]] == [401, 200]
        wait_until(lambda: len(server.log.splitlines()) == 5)
        (line,) = [line for line in server.log.splitlines() if reply.id.removeprefix("chatcmpl-") in line]
        assert "POST /v1/chat/completions 200" in line and "completion_tokens=12" in line
        assert "private" not in server.log and "sesame" not in server.log


def test_sigterm_lets_open_requests_finish_and_takes_no_more(tiny_plan):
    with Server(tiny_plan()) as server:
        held = server.hold(max_tokens=10)
        wait_until(lambda: server.metric("num_requests_running"))
        server.process.send_signal(signal.SIGTERM)
        assert json.load(held.getresponse())["usage"]["completion_tokens"] == 10
        with pytest.raises(openai.APIConnectionError):
            server.complete()
        assert server.process.wait(60) == 0


def test_draining_has_a_limit(tiny_plan):
    with Server(tiny_plan(), "--drain-seconds", 1) as server:
        held = server.hold()
        wait_until(lambda: server.metric("num_requests_running"))
        server.process.send_signal(signal.SIGTERM)
        assert held.getresponse().status == 503 and server.process.wait(60) == 0


def test_when_the_engine_dies_open_requests_and_health_say_so(tiny_plan):
    with Server(tiny_plan()) as server:
        held, stream = server.hold(), server.complete([HOLD_TOKEN], max_tokens=900, stream=True)
        wait_until(lambda: server.metric("num_requests_running") == 2)
        with pytest.raises(openai.InternalServerError, match="engine failed"):
            server.complete([FATAL_TOKEN])
        with pytest.raises(openai.APIError, match="engine failed"):
            list(stream)
        assert held.getresponse().status == 500
        assert server.call("/health")[0] == server.call("/v1/completions", {"prompt": "a"})[0] == 503


def test_a_port_in_use_is_named(tiny_plan):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = precast("serve", tiny_plan(), "--port", taken.getsockname()[1])
    assert result.returncode == 2 and "already in use" in result.stderr
