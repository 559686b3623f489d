"""Measure replicas and stages against one process, on two Ray nodes of which one lacks the plan.

    python benchmarks/cluster.py PLAN [--parts replicas stages] [--rounds 3]

Every server has one thread a process, and each node one CPU. It all runs in network namespaces with no route out, so it
needs `unshare` and `ip`. The single process and the cluster take turns, and each gets its best round.
"""

import argparse
import asyncio
import itertools
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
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
LONE_REQUESTS = 100
TICKS = os.sysconf("SC_CLK_TCK")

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


def resident_mib(pid: int, kinds: tuple[str, ...] = ("RssAnon", "RssFile")) -> float:
    """By default, leave out the shared memory of Ray's object store, which is its node's."""
    return sum(int(x.split()[1]) for x in ray_nodes.lines(f"/proc/{pid}/status") if x.startswith(kinds)) / 1024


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

    async def front_costs(self) -> tuple[float, float]:
        """Return the CPU seconds of the server's own process for a lone request, and for each token under load."""
        at_once = AT_ONCE["replicas"]
        marks = [cpu_seconds(self.server.process.pid)]
        for length in (SHORT_TOKENS, NEW_TOKENS):
            await self.throughput(at_once, length)
            marks.append(cpu_seconds(self.server.process.pid))
        for _ in range(LONE_REQUESTS):
            await self.stream(1, 1)
        short, long = (later - earlier for earlier, later in itertools.pairwise(marks))
        per_request = (cpu_seconds(self.server.process.pid) - marks[-1]) / LONE_REQUESTS
        return per_request, (long - short) / (at_once * (NEW_TOKENS - SHORT_TOKENS))


def report(name: str, alone: float, spread: float) -> None:
    print(f"  {name:26}{alone:10.1f}{spread:10.1f}{spread / alone:8.2f}", flush=True)


async def compare(part: str, servers: Sequence[Server], rounds: int) -> None:
    """Print the figures of one process and of a cluster."""
    at_once = AT_ONCE[part]
    print(f"--{part} 2, {at_once} at once: one process, the cluster, and their ratio")
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as session:
        clients = [Client(server, session) for server in servers]
        for client in clients:
            await client.throughput(at_once, SHORT_TOKENS)
        rates = []
        for number in range(rounds):
            rates.append([await client.throughput(at_once) for client in clients])
            report(f"round {number + 1}", *rates[-1])
            if number == 0:
                found = (ray_nodes.processes(name).values() for name in ("WorkerActor", "StageActor"))
                largest = max((pid for nodes in found for own in nodes for pid in own), key=resident_mib)
                pids = servers[0].process.pid, largest
                report("largest process, MiB", *map(resident_mib, pids))
                report("with Ray's object store", *(resident_mib(pid, ("VmRSS",)) for pid in pids))
        report("tokens a second", *map(max, zip(*rates, strict=True)))
        if part == "replicas":
            times = [[1e3 * await client.stream(1, 1) for client in clients] for _ in range(LONE_REQUESTS)]
            report("first token, ms", *map(statistics.median, zip(*times, strict=True)))
            report("cached tokens", *[sum(await asyncio.gather(*map(x.chat, range(CHATS)))) for x in clients])
            per_request, per_token = await clients[1].front_costs()
            print(
                f"  the front's CPU time: {1e3 * per_request:.1f} ms a lone request, {1e3 * per_token:.2f} ms a token"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--parts", nargs="+", choices=list(AT_ONCE), default=list(AT_ONCE))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not ray_nodes.is_isolated():
        if reason := ray_nodes.why_not_isolated():
            sys.exit(reason)
        os.execvp("unshare", ray_nodes.isolated(sys.executable, *sys.argv))

    plan = args.plan.resolve()
    with closing(ray_nodes.TwoNodes(hidden=[plan])):
        for part in args.parts:
            with running(plan) as alone, running(plan, f"--{part}", 2, "--ray-address", "auto") as spread:
                asyncio.run(compare(part, [alone, spread], args.rounds))


if __name__ == "__main__":
    main()
