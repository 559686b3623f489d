"""Measure replicas and stages against one process, on two Ray nodes of which one lacks the plan.

    python benchmarks/cluster.py PLAN [--parts replicas stages] [--rounds 2]

Every server has one thread a process, and each node one CPU. It all runs in network namespaces with no route out, so it
needs `unshare` and `ip`. The single process is measured before Ray starts and after it ends, and gets its best round.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import aiohttp
import ray_nodes
from serving import Server

NEW_TOKENS = 64
SHORT_TOKENS = 2
AT_ONCE = {"replicas": 32, "stages": 16}
CHATS, TURNS = 16, 5
FIRST_TOKENS = 100
FRONT_REQUESTS = 100
TICKS = os.sysconf("SC_CLK_TCK")

Figures = dict[str, float]
rng = random.Random(0)


@contextmanager
def running(plan: Path, *flags: object) -> Iterator[Server]:
    with Server(plan, *flags, command=[ray_nodes.BIN / "precast"], start_seconds=600) as server:
        yield server
        server.process.terminate()
        server.process.wait()


def tokens(count: int) -> list[int]:
    return rng.choices(range(10, 250), k=count)


def cpu_seconds(pid: int) -> float:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13])) / TICKS


def resident_mib(pid: int) -> float:
    (line,) = (line for line in ray_nodes.lines(f"/proc/{pid}/status") if line.startswith("VmRSS"))
    return int(line.split()[1]) / 1024


class Client:
    """Puts loads on one server."""

    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.server = server
        self.session = session

    async def stream(self, prompt_tokens: int, new_tokens: int) -> float:
        """Read a whole reply, and return the seconds to its first token."""
        body = {"prompt": tokens(prompt_tokens), "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        start = time.perf_counter()
        async with self.session.post(f"{self.server.url}/completions", json=body | {"stream": True}) as response:
            times = [time.perf_counter() async for line in response.content if line.startswith(b'data: {"id"')]
        assert len(times) == new_tokens
        return times[0] - start

    async def throughput(self, at_once: int, length: int = NEW_TOKENS) -> float:
        """Return the tokens generated a second, with the time of prompts of the same length."""
        start = time.perf_counter()
        await asyncio.gather(*(self.stream(length, length) for _ in range(at_once)))
        return at_once * length / (time.perf_counter() - start)

    async def chat(self, seed: int) -> int:
        """Hold one conversation, and return how many of its prompts' tokens were cached."""
        own = random.Random(seed)
        messages: list[dict[str, Any]] = [{"role": "system", "content": "Answer in one short sentence. " * 6}]
        cached = 0
        for _ in range(TURNS):
            messages.append({"role": "user", "content": f"{own.random()} {own.random()}: what follows?"})
            body = {"messages": messages, "max_tokens": own.randint(8, 24), "temperature": 0}
            async with self.session.post(f"{self.server.url}/chat/completions", json=body) as response:
                reply = await response.json()
            messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
            cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached

    async def measure(self, part: str, rounds: int) -> Figures:
        """Return a part's figures."""
        pid = self.server.process.pid
        costs = []  # CPU seconds for short replies and for long ones. The first also warms up
        for new_tokens in (SHORT_TOKENS, SHORT_TOKENS, NEW_TOKENS):
            began = cpu_seconds(pid)
            rates = [await self.throughput(AT_ONCE[part], new_tokens)]
            costs.append(cpu_seconds(pid) - began)
        found = [x for name in ("WorkerActor", "StageActor") for own in ray_nodes.processes(name).values() for x in own]
        figures = {"largest process, MiB": max(map(resident_mib, found or [pid]))}
        figures["tokens a second"] = max(rates + [await self.throughput(AT_ONCE[part]) for _ in range(rounds - 1)])
        if part == "replicas":
            figures["first token, ms"] = 1e3 * statistics.median([await self.stream(1, 1) for _ in range(FIRST_TOKENS)])
            figures["cached tokens"] = sum(await asyncio.gather(*map(self.chat, range(CHATS))))
        if part == "replicas" and found:
            began = cpu_seconds(pid)
            for _ in range(FRONT_REQUESTS):
                await self.stream(1, 1)
            figures["front, CPU ms a request"] = 1e3 * (cpu_seconds(pid) - began) / FRONT_REQUESTS
            more_tokens = AT_ONCE[part] * (NEW_TOKENS - SHORT_TOKENS)
            figures["front, CPU ms a token"] = 1e3 * (costs[2] - costs[1]) / more_tokens
        return figures


def measure(plan: Path, part: str, rounds: int, *flags: object) -> Figures:
    async def run() -> Figures:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session:
            return await Client(server, session).measure(part, rounds)

    with running(plan, *flags) as server:
        figures = asyncio.run(run())
    print(part, *flags or ["alone"], json.dumps(figures), file=sys.stderr, flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--parts", nargs="+", choices=list(AT_ONCE), default=list(AT_ONCE))
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if not ray_nodes.is_isolated():
        if reason := ray_nodes.why_not_isolated():
            sys.exit(reason)
        os.execvp("unshare", ray_nodes.isolated(sys.executable, *sys.argv))

    plan = args.plan.resolve()
    half = max(args.rounds // 2, 1)
    before = {part: measure(plan, part, half) for part in args.parts}
    with closing(ray_nodes.TwoNodes(hidden=[plan])):
        spread = {x: measure(plan, x, args.rounds, f"--{x}", 2, "--ray-address", "auto") for x in args.parts}
    for part in args.parts:
        after = measure(plan, part, half)
        print(f"\n--{part} 2, {AT_ONCE[part]} at once: one process, the cluster, and their ratio")
        for name, value in spread[part].items():
            if name in after:
                alone = (min if name.endswith("ms") else max)(before[part][name], after[name])
                print(f"  {name:26}{alone:10.1f}{value:10.1f}{value / alone:8.2f}")
            else:
                print(f"  {name:36}{value:10.3f}")


if __name__ == "__main__":
    main()
