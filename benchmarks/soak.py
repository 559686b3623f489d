"""Mixed requests, many at once and a third of them cancelled, on a small pool. Exits 1 if anything is amiss."""

import argparse
import http.client
import json
import random
import re
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from serving import running_server
from tqdm import tqdm

from precast.runtime.bench.workload import WORDS

PATIENCE_SECONDS = 600
ALLOWED_GROWTH_MB = 20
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
        found = re.findall(r"^precast:(\S+) (\S+)$", response.read().decode(), re.MULTILINE)
    return {name: float(value) for name, value in found}


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--kv-cache-tokens", default="2048")
    args = parser.parse_args()
    with running_server(args.plan, "--no-prefix-cache") as (url, _):
        alone = [send(url, make_body(number)) for number in tqdm(range(250), "alone", disable=None)]
    with running_server(args.plan, "--kv-cache-tokens", args.kv_cache_tokens) as (url, pid):

        def one(number: int) -> tuple[str, float]:
            chooser = random.Random(-number)
            body = make_body(number) | {"stream": chooser.random() < 0.5}
            body["service_tier"] = chooser.choice(["priority", "default", "default", "flex"])
            texts = send(url, body, chooser.random() if number % 3 == 0 else None)
            return "left" if texts is None else "same" if texts and texts == alone[
                number % 250
            ] else "wrong", resident_mb(pid)

        with ThreadPoolExecutor(args.clients) as clients:
            results = list(tqdm(clients.map(one, range(args.requests)), "together", args.requests, disable=None))
        time.sleep(1)
        metrics = read_metrics(url)
    outcomes, quarter = Counter(outcome for outcome, _ in results), args.requests // 4
    memory = [round(max(mb for _, mb in results[i * quarter : (i + 1) * quarter])) for i in range(4)]
    left_over = {
        name: metrics[name] for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    }
    print(f"{outcomes['same']} equal to their output alone, {outcomes['wrong']} not, {outcomes['left']} clients left")
    cancelled = metrics.get('requests_finished_total{reason="cancelled"}', 0)
    print(f"{metrics['num_preemptions_total']:.0f} preemptions, {cancelled:.0f} cancelled; afterwards {left_over}")
    print(f"resident MB by quarter: {memory}")
    return int(outcomes["wrong"] > 0 or any(left_over.values()) or memory[3] - memory[1] > ALLOWED_GROWTH_MB)


if __name__ == "__main__":
    raise SystemExit(main())
