"""Precast beside OpenVINO GenAI, ONNX Runtime GenAI and llama.cpp, taking turns. docs/performance.md has the method."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from peers import DRIVERS, find_peers

from precast.cli.display import print_table
from precast.runtime.bench.tables import number
from precast.runtime.system import hardware

OURS = "Precast"
SETTLE_SECONDS = 0.3  # lets the last engine's threads stop spinning

Command = list[str | Path]


@dataclass(frozen=True)
class Timing:
    to_first: float  # seconds until every prompt had a token
    after: float
    tokens_after: int


@dataclass(frozen=True)
class Workload:
    prompts: int
    length: int
    new_tokens: int
    rates: dict[str, Callable[[Timing], float]]


WORKLOADS = {
    "prefill": Workload(1, 512, 1, {"prefill": lambda t: 512 / t.to_first}),
    "decode": Workload(1, 1, 128, {"decode": lambda t: 128 / (t.to_first + t.after)}),
    "batch": Workload(16, 128, 128, {"16 at once": lambda t: t.tokens_after / t.after}),
    "long": Workload(
        1,
        4096,
        128,
        {"prefill 4,096": lambda t: 4096 / t.to_first, "decode 4,096": lambda t: t.tokens_after / t.after},
    ),
}


class Driver:
    """A process of `drivers.py`, or of `llama_driver.c`."""

    def __init__(self, command: Command) -> None:
        # `make setup` compiles no bytecode, where a plain `pip install` does: let the first run write it.
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )
        self._command = command
        self._random = random.Random(0)

    def time(self, prompts: int, length: int, new_tokens: int) -> Timing:
        assert self._process.stdin and self._process.stdout
        tokens = [self._random.randrange(100, 30000) for _ in range(prompts * length)]
        print(prompts, length, new_tokens, *tokens, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline().split()):
            raise SystemExit(f"{' '.join(map(str, self._command))} stopped: see its message above.")
        return Timing(float(answer[0]), float(answer[1]), int(answer[2]))

    def close(self) -> None:
        self._process.communicate()


def start_to_first_token(command: Command) -> float:
    start = time.perf_counter()
    driver = Driver(command)
    driver.time(1, 16, 1)
    elapsed = time.perf_counter() - start
    driver.close()
    return elapsed


def measure(quant: str, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Return each engine's best round of each measure."""
    commands: dict[str, Command] = {
        OURS: [sys.executable, DRIVERS, "precast", args.work / f"precast-{quant}", str(args.threads)],
        **{peer.name: peer.command(args.threads) for peer in find_peers(args.work, quant)},
    }
    engines = list(commands)
    results: dict[str, dict[str, float]] = {engine: {} for engine in engines}

    def record(name: str, key: str, value: float, better: Callable[[float, float], float] = max) -> None:
        print(f"{quant} {key}: {name} {value:.2f}", file=sys.stderr)
        results[name][key] = better(value, results[name].get(key, value))

    drivers = {engine: Driver(command) for engine, command in commands.items()}
    for driver in drivers.values():
        driver.time(1, 128, 8)
    for name in args.workloads:
        workload = WORKLOADS[name]
        for engine in engines * (args.rounds if name in ("prefill", "decode") else args.long_rounds):
            time.sleep(SETTLE_SECONDS)
            timing = drivers[engine].time(workload.prompts, workload.length, workload.new_tokens)
            for key, rate_of in workload.rates.items():
                record(engine, key, rate_of(timing))
    for driver in drivers.values():
        driver.close()
    for engine in engines * args.rounds:
        record(engine, "start", start_to_first_token(commands[engine]), min)
    return results


def table(quant: str, results: dict[str, dict[str, float]]) -> list[list[str]]:
    ours = results[OURS]
    peers = [engine for engine in results if engine != OURS]
    rows = [[quant, *ours]] + [[engine, *map(number, figures.values())] for engine, figures in results.items()]
    if peers:
        ratios = [ours[key] / max(results[peer][key] for peer in peers) for key in ours if key != "start"]
        rows.append(["to the fastest peer", *(f"{ratio:.2f}x" for ratio in ratios), ""])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the folder that prepare.sh filled")
    parser.add_argument("--quant", nargs="+", default=["int4", "int8"])
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--threads", type=int, default=hardware.usable_cpus())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, default=2, help="for `batch` and `long`")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures, for speed_chart.py")
    args = parser.parse_args()
    print(f"{hardware.cpu_name()}, {args.threads} threads; tokens a second, and seconds to start")
    figures = {}
    for quant in args.quant:
        figures[quant] = measure(quant, args)
        print_table(table(quant, figures[quant]))
        if args.json:
            args.json.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
