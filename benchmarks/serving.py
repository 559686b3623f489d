"""What serving a plan over HTTP costs, what the prefix cache saves, and how long a big prompt pauses other streams."""

import argparse
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path

from precast.runtime import Engine, SamplingParams
from precast.runtime.bench.clients import Trace
from precast.runtime.bench.load import Load, apply_load, summarize_load
from precast.runtime.bench.server_client import ServerClient
from precast.runtime.bench.workload import Query, made_up_queries


@contextmanager
def running_server(plan: str, *options: str, descriptors: int | None = None) -> Iterator[tuple[str, int]]:
    """Start a server on a free loopback port, and yield its URL and its process id."""
    command = [Path(sys.executable).with_name("precast"), "serve", plan, "--port", "0", *options]
    if descriptors:
        command = ["prlimit", f"--nofile={descriptors}", *command]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"http://\S+", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.1)
            yield found[0], process.pid
        finally:
            process.terminate()


def words(count: int) -> str:
    return str(next(made_up_queries(count, 1, None, raw=True)).prompt)


def timed(client: ServerClient, prompt: str, max_tokens: int) -> Trace:
    client.send(Query(prompt, max_tokens, ignore_eos=True), trace := Trace(time.perf_counter()))
    trace.ended = time.perf_counter()
    return trace


def compare_throughput(client: ServerClient, plan: str, rounds: int) -> None:
    load = Load("concurrency", 16)
    direct = served = 0.0
    with Engine(plan) as engine:
        for _ in range(rounds):
            queries = list(islice(made_up_queries(128, 128, random.getrandbits(32), raw=True), 16))
            start = time.perf_counter()
            engine.generate([q.prompt for q in queries], SamplingParams(max_tokens=128, temperature=0, ignore_eos=True))
            direct = max(direct, 16 * 128 / (time.perf_counter() - start))
            result = summarize_load(load, apply_load(client, queries, load, lambda: None))
            served = max(served, result.output_tokens_per_second)
    print(f"16 clients: {served:.0f} tokens/s over HTTP, {direct:.0f} by Engine.generate: {served / direct:.2f}x")


def compare_prefix(client: ServerClient) -> None:
    prefix = words(1000)
    cold, warm = (timed(client, f"{prefix} {words(8)}", 1) for _ in range(2))
    first, second = cold.ended - cold.due, warm.ended - warm.due
    print(f"first token: {first:.2f} s, then {second:.3f} s with {warm.cached_tokens} cached: {first / second:.0f}x")


def measure_pause(client: ServerClient) -> None:
    with ThreadPoolExecutor(4) as others:
        streams = [others.submit(timed, client, words(16), 300) for _ in range(4)]
        time.sleep(1)
        long = timed(client, words(2000), 1)
    during = [t for t in streams[0].result().arrivals if long.due < t < long.ended]
    pause = max(later - earlier for stream in streams for earlier, later in pairwise(stream.result().arrivals))
    print(
        f"a prompt of {long.prompt_tokens} took {long.ended - long.due:.2f} s, in which another stream got "
        f"{len(during)} tokens; the longest pause was {pause:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with running_server(args.plan) as (url, _):
        client = ServerClient(url, None, None)
        timed(client, words(300), 4)
        compare_throughput(client, args.plan, args.rounds)
        compare_prefix(client)
        measure_pause(client)


if __name__ == "__main__":
    main()
