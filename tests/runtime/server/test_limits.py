"""No client can stall the server, or make it hold memory without a bound."""

import contextlib
import json
import resource
import signal
import socket
import sys

import openai
import pytest
from serving import HOLD_TOKEN, RIGGED, STUCK_TOKEN, Server, wait_until

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


def rigged(preamble="", **limits):
    """The command with lower limits, so that a test need not wait for the real ones."""
    imports = ["from precast.runtime.api import limits as api", "from precast.runtime.server import limits"]
    lines = [f"(api if hasattr(api, {name!r}) else limits).{name} = {value}" for name, value in limits.items()]
    return sys.executable, "-c", "\n".join([*imports, *lines, preamble, RIGGED])


def connect(server, sent=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.port))
    with contextlib.suppress(ConnectionError):
        client.sendall(sent)
    return client


def post(server, **fields):
    body = json.dumps(fields).encode()
    return connect(server, HEAD % len(body) + body)


def is_closed(client):
    client.setblocking(False)
    try:
        return client.recv(1) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


def test_a_client_that_stalls_in_its_request_is_cut_off_and_one_that_waits_for_a_reply_is_not(tiny_plan):
    with Server(tiny_plan(), command=rigged(HEADER_SECONDS=2, BODY_SECONDS=2)) as server:
        patient, reused = server.hold(max_tokens=15), server.send("/health")
        reused.getresponse().read()
        reused.sock.sendall(b"GET /hea")
        for client in [connect(server, sent) for sent in (b"", b"POST /v1/compl", HEAD % 100 + b"{")] + [reused.sock]:
            wait_until(lambda client=client: is_closed(client))
        assert json.load(patient.getresponse())["usage"]["completion_tokens"] == 15


def test_more_silent_connections_than_descriptors_keep_nobody_out(tiny_plan):
    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with Server(tiny_plan(), preexec_fn=few_descriptors) as server:
        held = server.hold(max_tokens=10)
        wait_until(lambda: server.metric("num_requests_running"))
        silent = [connect(server, HEAD % 100 if number % 2 else b"") for number in range(300)]
        assert server.call("/health")[0] == 200 and server.complete().usage.completion_tokens == 12
        assert json.load(held.getresponse())["usage"]["completion_tokens"] == 10
        assert is_closed(silent[0]) and not is_closed(silent[-1])


def test_stalled_bodies_share_a_cap_on_memory(tiny_plan):
    with Server(tiny_plan(), command=rigged(MAX_BUFFERED_BYTES=3_500_000)) as server:
        stalled = [connect(server, HEAD % 2_000_000 + b" " * 1_000_000) for _ in range(8)]
        wait_until(lambda: sum(map(is_closed, stalled)) == 5)
        assert server.complete().usage.completion_tokens == 12


@pytest.mark.parametrize("limit", [{"MAX_STREAM_BACKLOG": 5000}, {"UNREAD_SECONDS": 2, "MAX_STREAM_BACKLOG": 10**9}])
def test_a_stream_that_is_never_read_is_dropped(tiny_plan, limit):
    with Server(tiny_plan(), "--kv-cache-tokens", 65536, command=rigged(**limit, MAX_HELD_OUTPUT=10**9)) as server:
        with post(server, prompt="a", n=64, logprobs=20, max_tokens=1000, ignore_eos=True, stream=True):
            wait_until(lambda: server.metric("requests_finished_total"))
        assert server.metric("generation_tokens_total") < 64 * 1000


def test_when_replies_outgrow_their_room_the_largest_alone_fails(tiny_plan):
    with Server(tiny_plan(), command=rigged(MAX_HELD_OUTPUT=2000)) as server:
        small = server.hold(max_tokens=10)
        with pytest.raises(openai.InternalServerError, match="Stream it"):
            server.complete(max_tokens=200, logprobs=20)
        assert small.getresponse().status == 200
        assert len(list(server.complete(max_tokens=200, logprobs=20, stream=True))) == 200


def test_log_probabilities_that_would_be_sent_at_once_have_a_limit(tiny_plan):
    with Server(tiny_plan(), command=rigged(MAX_REPLY_LOGPROBS=420)) as server:
        for options in ({"max_tokens": 21}, {"prompt": "a" * 21, "echo": True, "stream": True}):
            with pytest.raises(openai.BadRequestError, match="limit is 420"):
                server.complete(logprobs=20, **options)
        unbounded = server.chat(max_tokens=None, logprobs=True, top_logprobs=20, extra_body={"ignore_eos": True})
        assert (unbounded.usage.completion_tokens, unbounded.choices[0].finish_reason) == (20, "length")


SLOW_PREPARATION = """
import sys, time
from precast.runtime.api.endpoints import Endpoint

def prepare(self, context, fields, real=Endpoint.prepare):
    if "metadata" in fields:
        print("preparing", file=sys.stderr, flush=True)
        time.sleep(2)
    return real(self, context, fields)

Endpoint.prepare = prepare
"""


def test_preparing_is_counted_in_the_queue_and_cancelled(tiny_plan):
    with Server(tiny_plan(), "--max-queue", 4, command=rigged(SLOW_PREPARATION)) as server:
        large = [post(server, prompt="a", metadata={"padding": "x" * 70_000}) for _ in range(4)]
        wait_until(lambda: server.call("/tokenize", {"prompt": "a"})[0] == 429)
        for client in large:
            client.close()
        wait_until(lambda: server.log.count(" 499 ") >= 3)
        assert server.complete(extra_body={"metadata": {"padding": "x" * 70_000}}).choices
        assert server.log.count("preparing") <= 3


def test_a_bias_is_checked_once_however_many_choices_share_it(tiny_plan):
    counting = """
import sys
from precast.runtime import params
def check(self, real=params.SamplingParams.__post_init__):
    if self.logit_bias:
        print("checked a bias", file=sys.stderr, flush=True)
    real(self)
params.SamplingParams.__post_init__ = check
"""
    with Server(tiny_plan(), command=(sys.executable, "-c", counting + RIGGED)) as server:
        bias = {str(token): 100 if token == 65 else -100 for token in range(259)}
        reply = server.complete(["a", "b", "c", "d"], n=64, max_tokens=2, logit_bias=bias)
        assert [choice.text for choice in reply.choices] == ["AA"] * 256
        assert server.log.count("checked a bias") == 1


def test_a_stuck_step_fails_the_health_check_and_does_not_outlast_sigterm(tiny_plan):
    preamble = "from precast.runtime.core import loop; loop.STALL_SECONDS = 1"
    with Server(tiny_plan(), "--drain-seconds", 0, command=rigged(preamble)) as server:
        stuck = server.hold(prompt=[STUCK_TOKEN])
        wait_until(lambda: server.call("/health")[0] == 503)
        assert "finished no step" in server.call("/health")[1]["error"]["message"]
        server.process.send_signal(signal.SIGTERM)
        assert stuck.getresponse().status == 503 and server.process.wait(60) == 1


def test_a_stream_that_outlasts_the_draining_ends_with_an_error_event(tiny_plan):
    with Server(tiny_plan(), "--drain-seconds", 1) as server:
        stream, stalled = server.complete([HOLD_TOKEN], max_tokens=900, stream=True), connect(server, HEAD % 9)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(60) == 0 and is_closed(stalled)


def properties(count, value=None):
    return {"type": "object", "properties": {f"p{number}": value or {"type": "integer"} for number in range(count)}}


def test_a_grammar_that_is_too_large_is_refused_before_it_is_compiled(tiny_plan):
    preamble = "import llguidance; llguidance.LLMatcher = None"
    refusals = {
        "8,000 properties in one object, and the limit is 1,000": {"json": properties(8000)},
        "properties, and the limit is 5,000": {"json": properties(100, properties(100))},
        "50,000 choices, and the limit is 10,000": {"choice": [str(number) for number in range(50_000)]},
        "20,000 choices": {"json": {"enum": list(range(20_000))}},
        "characters as a grammar": {"regex": "a" * 2_000_000},
    }
    with Server(tiny_plan(), command=rigged(preamble)) as server:
        for message, outputs in refusals.items():
            status, reply = server.call("/v1/completions", {"prompt": "a", "structured_outputs": outputs})
            assert status == 400 and message in reply["error"]["message"]


def test_no_depth_of_nesting_is_the_servers_failure(agent_server):
    for depth in (200, *range(900, 1000, 5)):
        deep = "[" * depth + "]" * depth
        for path, fields in {
            "/v1/completions": f'"prompt": "a", "user": {deep}',
            "/v1/responses": f'"input": "a", "metadata": {{"a": {deep}}}',
            "/v1/chat/completions": '"messages": [{"role": "user", "content": "a"}], '
            f'"tools": [{{"name": "f", "parameters": {{"a": {deep}}}}}]',
        }.items():
            assert agent_server.call(path, f"{{{fields}}}")[0] == 400


def test_a_stream_that_the_server_fails_to_write_ends_with_an_error_event(tiny_plan):
    preamble = """
from precast.runtime.api.choices import ChoicesJob
def on_piece(*_):
    raise RuntimeError("rigged")
ChoicesJob.on_piece = on_piece
"""
    with Server(tiny_plan(), command=rigged(preamble)) as server, pytest.raises(openai.APIError, match="Its log has"):
        list(server.complete(stream=True))
