"""Good clients among ones that leave, stall, never read and ask the most, on 1,024 descriptors and a small pool.

It exits with 1 if anything is amiss.
"""

import argparse
import http.client
import json
import os
import random
import re
import resource
import signal
import socket
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from bad_clients import BAD_CLIENTS, PAST_A_LIMIT, Victim, request
from serving import running_server

from precast.runtime.bench.workload import WORDS
from precast.runtime.plan.folder import Plan

DESCRIPTORS = 1024
DRAIN_SECONDS = 3
PATIENCE_SECONDS = 600
ALLOWED_GROWTH_MB = 1000  # at the peak, over the idle server
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 99}}, "required": ["n"]}
Json = dict[str, Any]


def make_body(number: int) -> Json:
    """One of 250 seeded requests, so that each can also be run alone."""
    chooser = random.Random(number % 250)
    shared = " ".join(random.Random(chooser.randrange(4)).choices(WORDS.split(), k=chooser.choice([0, 20, 50])))
    text = " ".join([shared, *chooser.choices(WORDS.split(), k=chooser.choice([1, 5, 10, 60]))])
    body: Json = chooser.choice([{"prompt": text}, {"messages": [{"role": "user", "content": text}]}])
    body |= {"max_tokens": chooser.randint(1, 40), "seed": chooser.getrandbits(30), "n": chooser.choice([1] * 9 + [2])}
    extras = [{}, {"temperature": 0}, {"top_p": 0.9}, {"frequency_penalty": 1}, {"stop": [" the"]}]
    return body | chooser.choice([*extras, {"structured_outputs": {"json": SCHEMA}}])


def send(url: str, body: Json, leave_after: float | None = None) -> list[str] | None:
    """The text of each choice, or None if the client left first."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE_SECONDS)
    try:
        connection.request("POST", "/v1/completions" if "prompt" in body else "/v1/chat/completions", json.dumps(body))
        if leave_after is not None:
            if body["stream"] and leave_after > 0.5:
                connection.getresponse().readline()  # leave while decoding
            else:
                time.sleep(leave_after)
            return None
        content = connection.getresponse().read().decode()
    finally:
        connection.close()
    events = re.findall(r"^data: (\{.*)$", content, re.MULTILINE) if body.get("stream") else [content]
    texts, finished = [""] * body["n"], 0
    for choice in (choice for event in events for choice in json.loads(event)["choices"]):
        message = choice.get("delta") or choice.get("message") or {}
        texts[choice["index"]] += choice.get("text") or message.get("content") or ""
        finished += choice["finish_reason"] is not None
    return texts if finished == body["n"] else []


def read_metrics(url: str) -> dict[str, float]:
    with urllib.request.urlopen(url.removesuffix("/v1") + "/metrics") as response:
        text = re.sub(r'\{model_name="[^"]*"\}|model_name="[^"]*",', "", response.read().decode())
    found = re.findall(r"^precast:(\S+) (\S+)$", text, re.MULTILINE)
    return {name: float(value) for name, value in found}


def memory_mb(pid: int, kind: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{kind}:")[1].split()[0]) * 1024 / 1e6


def time_refusal(port: int, sent: bytes) -> float:
    """Return the seconds until a request is refused, or infinity if it is not."""
    started = time.perf_counter()
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(sent)
        return time.perf_counter() - started if client.recv(10) == b"HTTP/1.1 4" else float("inf")


def time_shutdown(victim: Victim, pid: int) -> tuple[float, int]:
    """Return the seconds from SIGTERM to the exit, with stalled and unread requests open, and the exit code."""
    endless = request(prompt="a", n=64, max_tokens=1000, ignore_eos=True, stream=True)
    with victim.connections(100, endless[:-1]), victim.connections(2, endless):
        time.sleep(1)
        started = time.perf_counter()
        os.kill(pid, signal.SIGTERM)
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        return time.perf_counter() - started, ended.si_status


def outcome(url: str, number: int, alone: list[list[str] | None]) -> str:
    """Send one of the good clients' requests, a third of which leave early."""
    chooser = random.Random(-number)
    body = make_body(number) | {"stream": chooser.random() < 0.5}
    body["service_tier"] = chooser.choice(["priority", "default", "default", "flex"])
    try:
        texts = send(url, body, chooser.random() if number % 3 == 0 else None)
    except (OSError, KeyError):
        return "unanswered"
    return "left" if texts is None else "same" if texts and texts == alone[number % len(alone)] else "wrong"


def repeat(client: Callable[[Victim], None], victim: Victim) -> None:
    while not victim.stop.is_set():
        client(victim)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--kv-cache-tokens", default="2048")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * DESCRIPTORS, 4 * DESCRIPTORS))
    with running_server(args.plan, "--no-prefix-cache") as (url, _):
        alone = [send(url, make_body(number)) for number in range(250)]
    options = "--kv-cache-tokens", args.kv_cache_tokens, "--drain-seconds", str(DRAIN_SECONDS)
    with running_server(args.plan, *options, descriptors=DESCRIPTORS) as (url, pid):
        victim = Victim(urlsplit(url).port, Plan(args.plan).manifest.vocab_size, threading.Event())
        send(url, make_body(0))
        idle = memory_mb(pid, "VmRSS")
        with ThreadPoolExecutor(len(BAD_CLIENTS)) as bad, ThreadPoolExecutor(args.clients) as good:
            rounds = [bad.submit(repeat, client, victim) for client in BAD_CLIENTS]
            try:
                outcomes = Counter(good.map(lambda number: outcome(url, number, alone), range(args.requests)))
            finally:
                victim.stop.set()
        for finished in rounds:
            finished.result()
        time.sleep(2)
        metrics = read_metrics(url)
        refusals = {name: time_refusal(victim.port, sent) for name, sent in PAST_A_LIMIT.items()}
        peak = memory_mb(pid, "VmHWM")
        seconds, code = time_shutdown(victim, pid)
    left_over = {
        name: metrics[name] for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    }
    slowest = max(refusals, key=refusals.__getitem__)
    print(f"good clients' replies, against their output alone: {dict(outcomes)}")
    print(f"{metrics['num_preemptions_total']:.0f} preemptions; afterwards {left_over}")
    print(f"resident MB: {idle:.0f} when idle, {peak:.0f} at the peak")
    print(f"slowest refusal: {refusals[slowest]:.2f} s ({slowest})")
    print(f"exit code {code}, {seconds:.1f} s after SIGTERM, with {DRAIN_SECONDS} s of draining")
    return int(
        bool(outcomes["wrong"] or outcomes["unanswered"] or any(left_over.values()) or code)
        or peak - idle > ALLOWED_GROWTH_MB
        or refusals[slowest] > 1
        or seconds > DRAIN_SECONDS + 5
    )


if __name__ == "__main__":
    raise SystemExit(main())
