"""Precast beside OpenVINO GenAI and ONNX Runtime GenAI, taking turns. docs/performance.md gives the method."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from precast.cli.display import print_table
from precast.runtime import hardware

PEERS = ("openvino", "onnxruntime")
SETTLE_SECONDS = 0.5  # lets the last engine's threads stop spinning


class Driver:
    """A process of `drivers.py`."""

    def __init__(self, engine: str, quant: str, work: Path, threads: int) -> None:
        python = sys.executable if engine == "precast" else work / f"env-{engine}/bin/python"
        command = [python, Path(__file__).with_name("drivers.py"), engine, work / f"{engine}-{quant}", str(threads)]
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        self._random = random.Random(0)

    def seconds(self, prompts: int, length: int, new_tokens: int) -> float:
        assert self._process.stdin and self._process.stdout
        tokens = [[self._random.randrange(100, 30000) for _ in range(length)] for _ in range(prompts)]
        print(json.dumps([tokens, new_tokens]), file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def start_to_first_token(engine: str, quant: str, work: Path, threads: int) -> float:
    start = time.perf_counter()
    driver = Driver(engine, quant, work, threads)
    driver.seconds(1, 16, 1)
    elapsed = time.perf_counter() - start
    driver.close()
    return elapsed


def measure(engines: list[str], quant: str, work: Path, threads: int, rounds: int) -> dict[str, dict[str, float]]:
    def best(timed: Callable[[str], float]) -> dict[str, float]:
        times: dict[str, list[float]] = {engine: [] for engine in engines}
        for _ in range(rounds):
            for engine in engines:
                time.sleep(SETTLE_SECONDS)
                times[engine].append(timed(engine))
        return {engine: min(own) for engine, own in times.items()}

    starts = best(lambda engine: start_to_first_token(engine, quant, work, threads))
    drivers = {engine: Driver(engine, quant, work, threads) for engine in engines}
    for driver in drivers.values():
        driver.seconds(1, 512, 8)
    prefill = best(lambda engine: drivers[engine].seconds(1, 512, 1))
    decode = best(lambda engine: drivers[engine].seconds(1, 1, 128))
    prompts_alone = best(lambda engine: drivers[engine].seconds(16, 128, 1))
    with_replies = best(lambda engine: drivers[engine].seconds(16, 128, 128))
    for driver in drivers.values():
        driver.close()
    return {
        engine: {
            "prefill": 512 / prefill[engine],
            "decode": 128 / decode[engine],
            "16 at once": 16 * 127 / (with_replies[engine] - prompts_alone[engine]),
            "start": starts[engine],
        }
        for engine in engines
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder that prepare.sh filled")
    parser.add_argument("--quant", nargs="+", default=["int4", "int8"])
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--threads", type=int, default=hardware.usable_cpus())
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    print(
        f"{hardware.cpu_name()}, {args.threads} threads, best of {args.rounds}; tokens a second, and seconds to start"
    )
    for quant in args.quant:
        results = measure(["precast", *args.peers], quant, args.work, args.threads, args.rounds)
        ours = results["precast"]
        rows = [[engine, *(f"{value:.2f}" for value in own.values())] for engine, own in results.items()]
        if args.peers:
            ratios = [ours[key] / max(results[peer][key] for peer in args.peers) for key in ours if key != "start"]
            rows.append(["to the faster peer", *(f"{ratio:.2f}x" for ratio in ratios), ""])
        print_table([[quant, *ours], *rows])


if __name__ == "__main__":
    main()
