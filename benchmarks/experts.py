"""A MoE beside a dense model in the same format: decode in bytes of weights a second, and prefill in multiply-adds."""

import argparse
import math
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from precast.runtime import Engine, SamplingParams
from precast.runtime.plan.folder import Plan
from precast.runtime.text.tokenizer import Tokenizer

PROMPT, NEW_TOKENS, ROUNDS = "The history of the printing press begins", 64, 5
TEXT, PREFILL_TOKENS = Path(__file__).parent / "data/opticks.txt", 256


def decode_rate(engine: Engine) -> float:
    """Return tokens a second, with the time to the first taken off."""
    seconds = []
    for count in (1, 1 + NEW_TOKENS):
        start = time.perf_counter()
        engine.generate([PROMPT], SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))
        seconds.append(time.perf_counter() - start)
    return NEW_TOKENS / (seconds[1] - seconds[0])


def prefill_rate(engine: Engine, tokens: list[int]) -> float:
    """Return tokens a second, over one full step."""
    start = time.perf_counter()
    engine.generate([tokens], SamplingParams(max_tokens=1, temperature=0))
    return len(tokens) / (time.perf_counter() - start)


def multiply_adds(plan: Plan) -> float:
    """Return those of one prompt token in the layers' matrices. The head runs only for the last."""
    matrices = [x for x in plan.manifest.layouts["panels"].weights if x.streamed and x.packed]
    return sum(x.share * math.prod(x.shape) for x in matrices if x.shape[0] != plan.manifest.vocab_size)


def report_prefill(paths: list[Path], engines: list[Engine]) -> None:
    plans = [Plan(path) for path in paths]
    prompts = [Tokenizer(plan.tokenizer_files()).encode(TEXT.read_text()[:4000])[:PREFILL_TOKENS] for plan in plans]
    rounds = [list(map(prefill_rate, engines, prompts)) for _ in range(ROUNDS)]
    speeds = []
    for plan, rates in zip(plans, zip(*rounds, strict=True), strict=True):
        speeds.append(statistics.median(rates) * multiply_adds(plan))
        print(f"{plan.path}: prefill {statistics.median(rates):.0f} tokens/s, {speeds[-1] / 1e9:.1f} GMAC/s")
    print(f"The MoE's prefill does {speeds[0] / speeds[1]:.2f} times the dense model's multiply-adds a second.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moe", type=Path, help="a plan")
    parser.add_argument("dense", type=Path, help="a plan")
    paths = list(vars(parser.parse_args()).values())
    with ExitStack() as stack:
        engines = [stack.enter_context(Engine(path, kv_cache_tokens=512, prefix_cache=False)) for path in paths]
        rounds = [[decode_rate(engine) for engine in engines] for _ in range(ROUNDS)]  # by turns, to share any noise
        report_prefill(paths, engines)
    speeds = []
    for path, rates in zip(paths, zip(*rounds, strict=True), strict=True):
        rate, size = statistics.median(rates), Plan(path).manifest.layouts["panels"].streamed_bytes
        speeds.append(rate * size)
        print(f"{path}: {rate:.1f} tokens/s, {size / 2**20:.0f} MiB a token, {speeds[-1] / 1e9:.1f} GB/s")
    print(f"The MoE reads {speeds[0] / speeds[1]:.2f} times the dense model's bytes a second.")


if __name__ == "__main__":
    main()
