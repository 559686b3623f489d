"""What `test_ray.py` runs, each in a network namespace of its own: `python ray_scenarios.py NAME PATH...`."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import ray_nodes
import tiny
from prometheus_client.parser import text_string_to_metric_families
from ray_nodes import BIN, HEAD, OTHER, TwoNodes, lines, processes
from serving import Server, wait_until

from precast.runtime import Engine, SamplingParams

PRECAST = (str(BIN / "precast"),)
CLUSTER = ("--ray-address", "auto")
SLOW = 240  # seconds, for what takes a few on a quiet machine


@contextlib.contextmanager
def serve(plan, *flags, **process):
    with Server(plan, *flags, command=PRECAST, start_seconds=SLOW, **process) as server:
        try:
            yield server
        finally:
            print(*(line for line in server.log.splitlines() if " 200 " not in line), sep="\n")


def stop(server):
    server.process.terminate()
    assert server.process.wait(SLOW) == 0, server.log


def fails(*arguments, **environment):
    """Return the one line with which a command refuses."""
    ended = subprocess.run(
        [*PRECAST, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )
    assert ended.returncode == 2 and "Traceback" not in ended.stderr, ended.stderr
    return ended.stderr.splitlines()[-1]


def total(server, name):
    families = text_string_to_metric_families(server.send("/metrics").getresponse().read().decode())
    return sum(x.value for family in families for x in family.samples if x.name == f"precast:{name}")


def bodies(count, first=0, long_every=None):
    """Return requests whose prompts share prefixes, and some of which take several steps."""
    found = []
    for number in range(first, first + count):
        length = (3, 50, 20, 300)[number % 4] if count < 50 else 20
        prompt = [*(tiny.TOKENS * 2)[:length], number % 256]
        max_tokens = 700 if long_every and number % long_every == 0 else 16
        found.append({"prompt": prompt, "max_tokens": max_tokens, "seed": number, "logprobs": 0, "ignore_eos": True})
    return found


def in_one_process(plan, requests):
    with Engine(plan, threads=1) as engine:
        params = [SamplingParams(**{key: x for key, x in body.items() if key != "prompt"}) for body in requests]
        replies = engine.generate([body["prompt"] for body in requests], params)
    return [(reply.text, [entry.logprob for entry in reply.logprobs]) for reply in replies]


class Streams:
    """Streams requests, all at once, and gathers each one's text and log-probabilities."""

    def __init__(self, url, session):
        self.url, self.session, self.tasks, self.num_started = url, session, [], 0

    @classmethod
    @contextlib.asynccontextmanager
    async def to(cls, url, **options):
        timeout = aiohttp.ClientTimeout(total=2 * SLOW)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=timeout, **options
        ) as session:
            yield cls(url, session)

    def start(self, requests):
        self.tasks += [asyncio.create_task(self._read(body)) for body in requests]

    async def until_started(self, count):
        while self.num_started < count:
            await asyncio.sleep(0.005)
            assert not any(task.done() and task.exception() for task in self.tasks), await asyncio.gather(*self.tasks)

    async def _read(self, body):
        text, logprobs = "", []
        async with self.session.post(f"{self.url}/completions", json=body | {"stream": True}) as response:
            assert response.status == 200, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    assert "choices" in event, event
                    self.num_started += not logprobs
                    text += event["choices"][0]["text"]
                    logprobs += event["choices"][0]["logprobs"]["token_logprobs"]
        return text, logprobs


def streamed(url, requests, **options):
    async def run():
        async with Streams.to(url, **options) as streams:
            streams.start(requests)
            return await asyncio.gather(*streams.tasks)

    return asyncio.run(run())


def count_unroutable():
    """Return how often anything in this namespace has tried an address that is not in it."""
    names, values = (line.split() for line in lines("/proc/net/snmp") if line.startswith("Ip:"))
    in_six = [line.split()[1] for line in lines("/proc/net/snmp6") if "Ip6OutNoRoutes" in line] if HAS_IPV6 else []
    return sum(map(int, [values[names.index("OutNoRoutes")], *in_six]))


HAS_IPV6 = Path("/proc/net/snmp6").exists()


def listening():
    """Return the address and port of every socket that accepts connections, as the kernel spells them."""
    tables = ["/proc/net/tcp", *(["/proc/net/tcp6"] if HAS_IPV6 else [])]
    return [row[1].split(":") for table in tables for row in map(str.split, lines(table)) if row[3] == "0A"]


def on_one_machine(plan, work):
    assert ray_nodes.is_isolated()
    ray_nodes.shell(f"ip link add type veth; ip address add {HEAD}/24 dev veth0; ip link set veth0 up")
    requests = bodies(12)
    with serve(plan, "--replicas", 2, "--api-key", "key", key="key", stdout=subprocess.PIPE) as server:
        assert "2 replicas of cpu-" in server.log
        key = {"Authorization": "Bearer key"}
        assert streamed(server.url, requests, headers=key) == in_one_process(plan, requests)
        assert server.call("/v1/models")[0] == 401 and server.call("/health") == (200, {"status": "ok"})
        assert total(server, "generation_tokens_total") == 12 * 16 and total(server, "num_replicas") == 2
        assert total(server, "steps_total") >= 32

        first = server.client.responses.create(model="any", input="Hi", max_output_tokens=16)
        for pid in processes("WorkerActor")[HEAD]:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: server.call("/health")[0] == 503)
        second = server.client.responses.create(
            model="any", input="So", max_output_tokens=16, previous_response_id=first.id
        )
        assert second.usage.input_tokens > first.usage.input_tokens + 10 and server.call("/health")[0] == 200

        wait_until(lambda: total(server, "num_replicas") == 2, SLOW)
        loopback = ("0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000")
        assert len(listening()) > 5 and all(address in loopback for address, _ in listening()), listening()
        assert count_unroutable() == 0

        (gcs,) = {
            x for folder in Path("/proc").glob("[0-9]*") for x in _flags(folder) if x.startswith("--gcs-address=")
        }
        address = gcs.partition("=")[2]
        for token in ({"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "guess"}):
            assert "the token is missing or wrong" in fails("run", plan, "Hi", "--ray-address", address, **token)
        stop(server)
    wait_until(lambda: not processes(""))
    assert not server.process.stdout.read()
    before = count_unroutable()
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.connect(("192.0.2.1", 9))  # an address for documentation, to show that the count does rise
    assert count_unroutable() > before


def _flags(process):
    try:
        return (process / "cmdline").read_text().split("\0")
    except OSError:
        return []


def on_two_nodes(plan, new_plan, hybrid, work):
    served = Path(shutil.copytree(plan, Path(work, "plan")))
    with contextlib.closing(TwoNodes(hidden=[work, hybrid])) as nodes:
        assert "the cluster has 2 of 2 CPU free, on 2 nodes" in fails(
            "serve", plan, "--port", 0, "--replicas", 3, *CLUSTER
        )

        with serve(hybrid, "--stages", 2, *CLUSTER) as server:
            assert streamed(server.url, bodies(12)) == in_one_process(hybrid, bodies(12))
            assert {*processes("WorkerActor"), *processes("StageActor")} == {HEAD, OTHER}
            stop(server)
        wait_until(lambda: not processes("WorkerActor") and not processes("StageActor"))

        requests = bodies(250, long_every=25), bodies(250, 250, long_every=25)
        with serve(served, "--replicas", 2, *CLUSTER) as server:
            assert not nodes.cache(HEAD).exists() and len(list(nodes.cache(OTHER).glob("received/*"))) == 2
            replies = asyncio.run(_disturb(server, nodes, requests, served, new_plan))
            old = in_one_process(plan, [*requests[0], *requests[1]])
            assert replies[:250] == old[:250]
            new = in_one_process(new_plan, requests[1])
            assert all(own in either for own, *either in zip(replies[250:], old[250:], new, strict=True))
            assert streamed(server.url, requests[1][1:2]) == new[1:2] != old[251:252]
            stop(server)


async def _disturb(server, nodes, requests, served, new_plan):
    async def until(condition):
        await asyncio.to_thread(wait_until, condition, SLOW)

    async with Streams.to(server.url) as streams:
        streams.start(requests[0])
        await streams.until_started(150)
        os.kill(*processes("WorkerActor")[HEAD], signal.SIGKILL)
        await until(lambda: f"on {HEAD} has loaded" in server.log)
        resumed = total(server, "requests_resumed_total")
        assert resumed

        streams.start(requests[1][:200])
        await streams.until_started(350)
        nodes.cut_off()
        shutil.rmtree(served)
        shutil.copytree(new_plan, served)
        streams.start(requests[1][200:])
        replies = await asyncio.gather(*streams.tasks)
    assert total(server, "requests_resumed_total") > resumed and "has not answered" in server.log
    assert total(server, "generation_tokens_total") == sum(len(own) for _, own in replies)
    await until(lambda: server.complete() and "Unloaded" in server.log)
    return replies


def with_a_batch(plan, work):
    assert ray_nodes.is_isolated()
    prompts = Path(work, "prompts.txt")
    prompts.write_text("".join(f"Prompt {number}\n" for number in range(100)))

    def records(*flags):
        command = [
            *PRECAST,
            "run",
            plan,
            "--input",
            prompts,
            "--max-tokens",
            "20",
            "--seed",
            "1",
            "--logprobs",
            "0",
            *flags,
        ]
        return [json.loads(x) | {"cached_tokens": 0} for x in subprocess.check_output(command).splitlines()]

    expected = records()
    assert len(expected) == 100 and records("--replicas", "2") == expected == records(
        "--stages", "2", "--speculate", "ngram"
    )
    assert "this machine has" in fails("run", plan, "Hi", "--replicas", 1000)
    for address in ("auto", "127.0.0.1:1", "192.0.2.1:6379"):
        assert "one of its nodes" in fails("serve", plan, "--port", 0, "--ray-address", address, RAY_AUTH_TOKEN="any")


def with_a_range(plan, work):
    os.environ["RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S"] = "1"

    async def overload():
        async with Streams.to(server.url) as streams:
            while total(server, "num_replicas") < 2 or not any(x.done() for x in streams.tasks[-50:]):
                streams.start(bodies(50 - sum(not task.done() for task in streams.tasks), long_every=1))
                await asyncio.sleep(0.5)
            await asyncio.gather(*streams.tasks)

    with contextlib.closing(TwoNodes(hidden=[plan])):
        with serve(plan, "--replicas", "1:2", "--kv-cache-tokens", 2048, *CLUSTER) as server:
            assert total(server, "num_replicas") == 1
            asyncio.run(overload())
            assert processes("WorkerActor").keys() == {HEAD, OTHER}
        wait_until(lambda: not processes("WorkerActor"), SLOW)  # the front was killed, and could tidy nothing


def with_two_gpus(plan, work):
    """On the emulator, which the environment provides."""
    requests = bodies(1)
    with contextlib.closing(TwoNodes(hidden=[], cpus=(2, 1), gpus=2)):
        assert "3 of 3 CPU and 2 of 2 GPU free" in fails("serve", plan, "--port", 0, "--replicas", 3, *CLUSTER)
        with serve(plan, "--stages", 2, "--kv-cache-tokens", 1024, *CLUSTER) as server:
            assert "cuda-sm90 (1 layer) + cuda-sm90 (1 layer)" in server.log
            assert streamed(server.url, requests) == in_one_process(plan, requests)


def from_a_package(plan, work):
    package = Path(work, "package")
    subprocess.run([*PRECAST, "package", plan, "-o", package], check=True)
    os.chdir(package)
    os.environ |= {"PYTHONPATH": str(package), "PRECAST_API_KEY": "key"}
    url, key = "http://127.0.0.1:8000", {"Authorization": "Bearer key"}

    def status(path):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", 8000)) as connection:
            connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            return int(connection.recv(12)[9:])
        return time.sleep(0.5)

    with contextlib.closing(TwoNodes(hidden=[package / "plan"], cpus=(4, 4), dashboard=True)) as nodes:
        subprocess.run([BIN / "serve", "deploy", "serve.yaml"], check=True)
        wait_until(lambda: status("/health") == 200, SLOW)
        assert streamed(f"{url}/v1", bodies(12), headers=key) == in_one_process(plan, bodies(12))
        assert status("/v1/models") == 401 and status("/") == 200
        wait_until(lambda: list(nodes.cache(OTHER).glob("received/*-*")), SLOW)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
