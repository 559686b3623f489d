"""The time that a CPU plan spends on the host between its calls of `step`, with top-p sampling on."""

import argparse
import statistics
import time
import tomllib
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

from precast.runtime import SamplingParams
from precast.runtime.engine_core import EngineCore, EngineOptions

PROMPTS = tomllib.loads((Path(__file__).parent / "data/speculation.toml").read_text())
SAMPLING = ((0.8, 0.9), (1.0, 0.95))  # temperature and top_p
SEQUENCES, CONTEXTS = (1, 16, 64, 160), (512, 2048, 8000)


def time_steps(
    core: EngineCore, step: Callable[..., None], prompts: Sequence[list[int]], params: Sequence[SamplingParams]
) -> list[float]:
    """Return the mean milliseconds in `step`, in the sampling kernel and in neither, while all are decoding."""
    marks: list[tuple[float, float, float, bool]] = []
    executor: Any = core.loop.executor
    running = core.loop.scheduler.running
    sample = core._sample_kernel
    sampling_seconds = 0.0

    def timed_step(tokens: Any, *arguments: Any) -> None:
        start = time.perf_counter()
        step(tokens, *arguments)
        marks.append((start, time.perf_counter(), sampling_seconds, tokens.shape[0] == len(running) == len(prompts)))

    def timed_sample(*arguments: Any) -> int:
        nonlocal sampling_seconds
        start = time.perf_counter()
        token = sample(*arguments)
        sampling_seconds += time.perf_counter() - start
        return token

    executor._step = timed_step
    core._sample_kernel = sample and timed_sample
    list(core.complete([core.prepare(prompt, own) for prompt, own in zip(prompts, params, strict=True)]))
    core._sample_kernel = sample
    parts = [
        (end - start, after - before, following - end - (after - before))
        for (start, end, before, full), (following, _, after, still_full) in pairwise(marks)
        if full and still_full
    ]
    return [1e3 * statistics.mean(part) for part in zip(*parts, strict=True)]


def sampled(count: int, max_tokens: int, temperature: float, top_p: float) -> list[SamplingParams]:
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    return [SamplingParams(**options, seed=seed, ignore_eos=True) for seed in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    with closing(EngineCore(args.plan, EngineOptions(kv_cache_tokens=SEQUENCES[-1] * 2**13))) as core:
        kernels = core.loop.executor._step
        texts = PROMPTS["chat"] + PROMPTS["crowd"]
        chats = [core.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts]
        for count in (1, 16):
            for temperature, top_p in SAMPLING:
                params = sampled(count, args.tokens, temperature, top_p)
                step, sample, host = time_steps(core, kernels, chats[:count], params)
                total = step + sample + host
                print(
                    f"{count:2} at once, temperature {temperature}, top_p {top_p}: step {step:.1f} ms, "
                    f"sample {sample:.2f} ms, host {host:.2f} ms. Outside the kernels {host / total:.1%}, "
                    f"outside step {(sample + host) / total:.1%}"
                )

        print("Host microseconds for each sequence, with `step` skipped and one row of real logits for all:")
        logits = core.loop.executor._logits
        logits[1:] = logits[0]
        for context in CONTEXTS:
            costs = []
            for count in SEQUENCES:
                params = sampled(count, args.tokens, *SAMPLING[0])
                *_, host = time_steps(core, lambda *_: None, [[1] * context] * count, params)
                costs.append(f"{1e3 * host / count:4.0f} at {count}")
            print(f"context of {context:5,}: {', '.join(costs)}")


if __name__ == "__main__":
    main()
