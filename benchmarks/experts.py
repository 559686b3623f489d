"""Decode speed in bytes of weights a second, for a MoE beside a dense model in the same format."""

import argparse
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from precast.runtime import Engine, SamplingParams
from precast.runtime.plan.folder import Plan

PROMPT, NEW_TOKENS, ROUNDS = "The history of the printing press begins", 64, 5


def decode_rate(engine: Engine) -> float:
    """Return tokens a second, with the time to the first taken off."""
    seconds = []
    for count in (1, 1 + NEW_TOKENS):
        start = time.perf_counter()
        engine.generate([PROMPT], SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
        seconds.append(time.perf_counter() - start)
    return NEW_TOKENS / (seconds[1] - seconds[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moe", type=Path, help="a plan")
    parser.add_argument("dense", type=Path, help="a plan")
    paths = list(vars(parser.parse_args()).values())
    with ExitStack() as stack:
        engines = [stack.enter_context(Engine(path, kv_cache_tokens=256, prefix_cache=False)) for path in paths]
        rounds = [[decode_rate(engine) for engine in engines] for _ in range(ROUNDS)]  # by turns, to share any noise
    speeds = []
    for path, rates in zip(paths, zip(*rounds, strict=True), strict=True):
        rate, size = statistics.median(rates), Plan(path).manifest.layouts["panels"].streamed_bytes
        speeds.append(rate * size)
        print(f"{path}: {rate:.1f} tokens/s, {size / 2**20:.0f} MiB a token, {speeds[-1] / 1e9:.1f} GB/s")
    print(f"The MoE reads {speeds[0] / speeds[1]:.2f} times the dense model's bytes a second.")


if __name__ == "__main__":
    main()
