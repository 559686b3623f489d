"""A real `precast serve` process on a free loopback port."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

HOLD_TOKEN, FATAL_TOKEN, STUCK_TOKEN = 200, 201, 202

# The command as it is, but with steps slowed while HOLD_TOKEN starts a prompt, failing on FATAL_TOKEN, and
# never ending on STUCK_TOKEN.
RIGGED = f"""
import sys, time
from precast.cli.main import main
from precast.runtime.core.scheduler import Scheduler

def make_step(self, chunks, real=Scheduler.make_step):
    firsts = [chunk.request.tokens[0] for chunk in chunks]
    if {FATAL_TOKEN} in firsts:
        raise RuntimeError("rigged")
    time.sleep(600 if {STUCK_TOKEN} in firsts else 0.2 if {HOLD_TOKEN} in firsts else 0)
    return real(self, chunks)

Scheduler.make_step = make_step
sys.exit(main())
"""


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, plan, *options, key="none", command=(sys.executable, "-c", RIGGED), start_seconds=60, **process):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*command, "serve", plan, "--port", "0", "--threads", "1", *map(str, options)]
        self.process = subprocess.Popen(command, stderr=self._log, **process)
        found = wait_until(
            lambda: re.search(r"http://127\.0\.0\.1:(\d+)/v1", self.log) or self.process.poll(), start_seconds
        )
        assert self.process.poll() is None, self.log
        self.url, self.port = found[0], int(found[1])
        plain = openai.DefaultHttpxClient(verify=False)  # there is no TLS, and loading certificates is slow
        self.client = openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, timeout=120, http_client=plain)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log or "rigged" in self.log, self.log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def chat(self, content="Hi", **options):
        options = {"messages": [{"role": "user", "content": content}], "max_tokens": 12, "seed": 1, **options}
        return self.client.chat.completions.create(**{"model": "any", **options})

    def complete(self, prompt="Hi", **options):
        options = {"max_tokens": 12, "seed": 1, "extra_body": {"ignore_eos": True}, **options}
        return self.client.completions.create(prompt=prompt, **{"model": "any", **options})

    def send(self, path, body=None):
        """An open connection whose response has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request(
            "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body
        )
        return connection

    def call(self, path, body=None):
        response = self.send(path, body).getresponse()
        return response.status, json.load(response)

    def hold(self, length=1, **options):
        """Start a request that takes minutes."""
        return self.send(
            "/v1/completions", {"prompt": [HOLD_TOKEN] * length, "max_tokens": 1000, "ignore_eos": True, **options}
        )

    def metric(self, name, model=None):
        families = text_string_to_metric_families(self.send("/metrics").getresponse().read().decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"precast:{name}"]
        return sum(sample.value for sample in samples if model in (None, sample.labels["model_name"]))
