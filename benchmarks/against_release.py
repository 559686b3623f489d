"""Compare two versions of Precast on one model: speed, time to the first token, and the bits of the logits.

    python benchmarks/against_release.py OLD NEW HuggingFaceTB/SmolLM2-135M-Instruct

OLD and NEW are each a source tree, or a Python command that has Precast installed. Each builds its own plan from an
empty cache, and is driven through documented names alone. The exit code is 1 if the logits differ.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

PACKAGES = ("cli", "compiler", "quantize", "runtime", "targets")
WORKLOADS = {"prefill": (1, 512, 1), "decode": (1, 1, 64), "16 at once": (16, 1, 32)}  # prompts, length, new tokens
LONG_PREFILL = (1, 4096, 1)
SETTLE_SECONDS = 0.05  # lets the other version's threads stop spinning

COMMAND_LINE = "from precast.cli.main import main; raise SystemExit(main())"
FIRST_TOKEN = """
import sys
from precast.runtime import Engine, SamplingParams
print(Engine(sys.argv[1]).generate("Hello", SamplingParams(max_tokens=1, temperature=0))[0].token_ids, flush=True)
"""
SAVE_LOGITS = """
import sys
import numpy as np
from precast.runtime import Engine, SamplingParams
with Engine(sys.argv[1], prefix_cache=False) as engine:
    prompt = [1 + 37 * i % 199 for i in range(300)]
    (reply,) = engine.generate([prompt], SamplingParams(max_tokens=32, seed=0, logprobs=0, ignore_eos=True))
    decoded = [(entry.token_id, entry.logprob) for entry in reply.logprobs]
    np.savez(sys.argv[2], prefill=engine.logits(prompt), decode=np.array(decoded))
"""
TIME_WORKLOADS = """
import sys, time
from precast.runtime import Engine, SamplingParams
with Engine(sys.argv[1], prefix_cache=False) as engine:
    for line in sys.stdin:
        count, length, new_tokens = map(int, line.split())
        prompts = [[1 + (number + 37 * i) % 199 for i in range(length)] for number in range(count)]
        start = time.perf_counter()
        engine.generate(prompts, SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True))
        print(time.perf_counter() - start, flush=True)
"""


class Version:
    """One version of Precast, with a folder of its own for its plan and its cache."""

    def __init__(self, given: str, folder: Path, plan: Path | None) -> None:
        self.name = given
        self.plan = plan or folder / "plan"
        self._folder = folder
        self._environment = {
            **os.environ,
            "PRECAST_CACHE_DIR": str(folder / "cache"),
            "PYTHONPATH": str(folder / "links"),
            "PYTHONSAFEPATH": "1",  # nothing is imported from the current folder
            # Both start from bytecode, as an installed package does, and neither tree is written to.
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode"),
        }
        tree = Path(given).resolve()
        self._python = [sys.executable] if tree.is_dir() else shlex.split(given)
        (folder / "links").mkdir(parents=True)
        if tree.is_dir():
            _link_packages(tree, folder / "links/precast")

    def run(self, code: str, *arguments: object) -> str:
        """Run Python code to its end, and return what it printed."""
        done = subprocess.run(self._command(code, arguments), env=self._environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{self.name} failed:\n{done.stderr}")
        return done.stdout

    def location(self) -> Path:
        """Return the folder that its runtime is really imported from."""
        return Path(self.run("import precast.runtime as found; print(found.__path__[0])").strip()).resolve()

    def logits(self) -> dict[str, np.ndarray]:
        """Return a prompt's logits, and the tokens and log-probabilities of a seeded reply."""
        self.run(SAVE_LOGITS, self.plan, self._folder / "logits.npz")
        with np.load(self._folder / "logits.npz") as saved:
            return dict(saved)

    def seconds_to_output(self, code: str, *arguments: object) -> float:
        """Return the seconds from launching a process to the first byte that it prints."""
        command = self._command(code, arguments)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        start = time.perf_counter()
        with subprocess.Popen(command, env=self._environment, bufsize=0, **pipes) as process:
            first = process.stdout.read(1)
            seconds = time.perf_counter() - start
            _, errors = process.communicate()
        if process.returncode or not first:
            raise SystemExit(f"{self.name} gave no token:\n{errors.decode()}")
        return seconds

    @contextmanager
    def engine(self) -> Iterator[Callable[[Sequence[int]], float]]:
        """Keep an engine loaded, and yield a function that returns the seconds that a workload takes on it."""
        command = self._command(TIME_WORKLOADS, [self.plan])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=self._environment, text=True, **pipes) as process:

            def seconds(workload: Sequence[int]) -> float:
                print(*workload, file=process.stdin, flush=True)
                if not (answer := process.stdout.readline()):
                    raise SystemExit(f"{self.name} stopped: see its message above.")
                return float(answer)

            yield seconds

    def _command(self, code: str, arguments: Sequence[object]) -> list[str]:
        return [*self._python, "-c", code, *map(str, arguments)]


def _link_packages(tree: Path, package: Path) -> None:
    """Make a source tree's folders importable under their installed names."""
    package.mkdir()
    for name in PACKAGES:
        if not (tree / name).is_dir():
            raise SystemExit(f"{tree} has no {name} folder. Give the root of a Precast source tree.")
        (package / name).symlink_to(tree / name)


def take_turns(
    old: Callable[[], float], new: Callable[[], float], rounds: int, *, warm_up: bool = True
) -> list[tuple[float, float]]:
    """Return each round's two timings, after any round to warm up. Which goes first alternates."""
    pairs = []
    for number in range(rounds + warm_up):
        seconds = {}
        for measure in (old, new) if number % 2 else (new, old):
            time.sleep(SETTLE_SECONDS)
            seconds[measure] = measure()
        pairs.append((seconds[old], seconds[new]))
    return pairs[warm_up:]


def spread(values: list[float], form: str) -> str:
    """Return the median of the rounds, and the range of their middle half."""
    low, median, high = np.percentile(values, (25, 50, 75))
    return f"{form.format(median)} (middle half {form.format(low)} to {form.format(high)})"


def compare_speed(old: Version, new: Version, rounds: int, long_rounds: int) -> None:
    workloads = WORKLOADS | ({"prefill at 4,096": LONG_PREFILL} if long_rounds else {})
    with old.engine() as time_old, new.engine() as time_new:
        for name, workload in workloads.items():
            timers = partial(time_old, workload), partial(time_new, workload)
            is_long = workload == LONG_PREFILL
            pairs = take_turns(*timers, long_rounds if is_long else rounds, warm_up=not is_long)
            tokens = workload[0] * max(workload[1:])
            before, after = (tokens / statistics.median(own) for own in zip(*pairs, strict=True))
            ratios = spread([first / second for first, second in pairs], "{:.3f}x")
            print(f"{name}: {before:,.0f} to {after:,.0f} tokens/s, {ratios}", flush=True)


def compare_start(old: Version, new: Version, rounds: int) -> None:
    def from_command_line(version: Version) -> float:
        options = ("-p", "Hello", "--max-tokens", 1, "--temperature", 0)
        return version.seconds_to_output(COMMAND_LINE, "run", version.plan, *options)

    def from_python(version: Version) -> float:
        return version.seconds_to_output(FIRST_TOKEN, version.plan)

    for name, measure in {"precast run": from_command_line, "Engine": from_python}.items():
        pairs = take_turns(partial(measure, old), partial(measure, new), rounds)
        before, after = map(statistics.median, zip(*pairs, strict=True))
        differences = spread([second - first for first, second in pairs], "{:+.3f} s")
        print(f"start to first token, {name}: {before:.3f} to {after:.3f} s, {differences}", flush=True)


def compare_logits(old: Version, new: Version) -> bool:
    """Print how the logits compare, and return whether they are bit-identical."""
    before = old.logits()
    after = new.logits()
    same = {name: before[name].tobytes() == after[name].tobytes() for name in before}
    largest = np.abs(before["prefill"] - after["prefill"]).max()
    print("a prompt's logits:", "bit-identical" if same["prefill"] else f"DIFFERENT, by up to {largest:.3g}")
    print("a seeded reply and its log-probabilities:", "bit-identical" if same["decode"] else "DIFFERENT", flush=True)
    return all(same.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old")
    parser.add_argument("new")
    parser.add_argument("model")
    parser.add_argument("--quant", default="int4")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--long-rounds", type=int, default=0, help="of a 4,096-token prompt")
    parser.add_argument("--plans", nargs=2, type=Path, default=(None, None), help="two that are built already")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        old = Version(args.old, Path(folder) / "old", args.plans[0])
        new = Version(args.new, Path(folder) / "new", args.plans[1])
        for label, version in (("old", old), ("new", new)):
            print(f"{label}: {version.location()}", flush=True)
            if not any(args.plans):
                options = ("--quant", args.quant, "--no-eval", "-o", version.plan)
                version.run(COMMAND_LINE, "compile", args.model, *options)
        identical = compare_logits(old, new)
        compare_speed(old, new, args.rounds, args.long_rounds)
        compare_start(old, new, args.rounds)
    return 0 if identical else 1


if __name__ == "__main__":
    raise SystemExit(main())
