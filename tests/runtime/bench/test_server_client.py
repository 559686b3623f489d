import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from precast.runtime.bench.clients import Trace
from precast.runtime.bench.load import Load, apply_load
from precast.runtime.bench.server_client import ServerClient
from precast.runtime.bench.workload import Query
from precast.runtime.errors import OptionError, PrecastError

QUERY = Query("a", 3, ignore_eos=False)


def event(**choice):
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\n".encode()


END = event(finish_reason="stop")


@contextmanager
def serving(answer):
    """A server on loopback that calls `answer(handler)` to write each reply's body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            answer(self)

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_each_token_is_timed_before_the_server_sends_the_next():
    timed = threading.Semaphore(0)

    class Arrivals(list):
        def append(self, when):
            super().append(when)
            timed.release()

    def answer(handler):
        assert handler.headers["Accept-Encoding"] == "identity"
        for text in ("a", "\u2028", "\x85"):  # these two end a line for `str.splitlines`
            handler.wfile.write(event(text=text))
            assert timed.acquire(timeout=30)
        handler.wfile.write(END)

    with serving(answer) as url:
        ServerClient(url, "m", None).send(QUERY, trace := Trace(0, Arrivals()))
    assert len(trace.arrivals) == 3


def test_no_request_waits_for_a_connection():
    everyone = threading.Barrier(120, timeout=30)  # more than httpx's default of 100

    def answer(handler):
        everyone.wait()
        handler.wfile.write(END)

    with serving(answer) as url:
        traces = apply_load(ServerClient(url, "m", None), [QUERY] * 120, Load("concurrency", 120), lambda: None)
    assert [trace.error for trace in traces] == [None] * 120


def test_a_server_on_this_machine_is_reached_without_the_environments_proxy(monkeypatch):
    proxied = []
    with serving(proxied.append) as proxy, serving(lambda handler: handler.wfile.write(END)) as url:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy)
        for host in ("127.0.0.1", "localhost"):
            ServerClient(url.replace("127.0.0.1", host), "m", None).send(QUERY, Trace(0))
    assert not proxied


@pytest.mark.parametrize(
    ("body", "cause"),
    [(b"data: {\n", "does not stream as"), (b"data: []\n", "does not stream as"), (event(text="a"), "finish_reason")],
)
def test_a_broken_stream_is_a_failed_request(body, cause):
    with serving(lambda handler: handler.wfile.write(body)) as url, pytest.raises(PrecastError, match=cause):
        ServerClient(url, "m", None).send(QUERY, Trace(0))


def test_a_server_that_has_gone_is_a_clear_error():
    with serving(print) as url:
        pass
    with pytest.raises(PrecastError, match="Is the server running"):
        ServerClient(url, None, None)


@pytest.mark.parametrize(("url", "key"), [("http://127.0.0.1:port", None), ("http://127.0.0.1", "secret\n")])
def test_a_bad_url_or_key_is_refused_before_any_request(url, key):
    with pytest.raises(OptionError) as refusal:
        ServerClient(url, "m", key)
    assert "secret" not in str(refusal.value)


def test_httpx_is_loaded_only_to_reach_a_server():
    modules = "precast.cli.main, precast.cli.bench, precast.runtime.engine, precast.runtime.bench.run"
    assert (
        subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print('httpx' in sys.modules)"])
        == b"False\n"
    )
