"""The time that a CPU plan spends outside its kernels while it decodes, with top-p sampling on."""

import argparse
import ctypes
import time
import tomllib
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from precast.runtime import SamplingParams
from precast.runtime.engine_client import EngineOptions
from precast.runtime.engine_core import EngineCore

PROMPTS = tomllib.loads((Path(__file__).parent / "data/speculation.toml").read_text())
SAMPLING = ((0.8, 0.9), (1.0, 0.95))  # temperature and top_p
SEQUENCES, CONTEXTS = (1, 16, 64, 160), (512, 2048, 8000)
CACHE_TOKENS = 2**17
MAX_CALLS = 4096  # in a step


def time_steps(
    core: EngineCore, step: Callable[..., None], prompts: Sequence[list[int]], params: Sequence[SamplingParams]
) -> list[float]:
    """Return the median milliseconds in a step's kernels, between them, in sampling's kernel and in Python."""
    marks: list[tuple[float, float, float, float, float, bool]] = []
    stamps = np.zeros((MAX_CALLS, 2, 2), np.int64)  # [call, before or after, seconds or nanoseconds]
    room = ctypes.c_void_p(stamps.ctypes.data), ctypes.c_size_t(2 * MAX_CALLS)
    executor: Any = core.loop.executor
    running = core.loop.scheduler.running
    sample = core.sample_kernel
    sampling_seconds = 0.0

    def timed_step(lengths: dict[str, int]) -> None:
        entered = time.perf_counter()
        executor.library.symbols.precast_stamps_start(*room)
        start = time.perf_counter()
        step(lengths)
        seconds = time.perf_counter() - start
        executor.library.symbols.precast_stamps_start(None, ctypes.c_size_t(0))
        in_kernels = float((stamps[:, 1] - stamps[:, 0]).sum(axis=0) @ (1, 1e-9))
        is_full = lengths["num_tokens"] == len(running) == len(prompts)
        marks.append((entered, time.perf_counter(), in_kernels, seconds - in_kernels, sampling_seconds, is_full))

    def timed_sample(*arguments: Any) -> int:
        nonlocal sampling_seconds
        start = time.perf_counter()
        token = sample(*arguments)
        sampling_seconds += time.perf_counter() - start
        return token

    executor._step = timed_step
    core.sample_kernel = sample and timed_sample
    list(core.complete([core.prepare(prompt, own) for prompt, own in zip(prompts, params, strict=True)]))
    core.sample_kernel = sample
    parts = [
        (in_kernels, between, after - before, following - left - (after - before))
        for (_, left, in_kernels, between, before, full), (following, *_, after, still_full) in pairwise(marks)
        if full and still_full
    ]
    return list(1e3 * np.median(parts, axis=0))


def sampled(count: int, max_tokens: int, temperature: float, top_p: float) -> list[SamplingParams]:
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    return [SamplingParams(**options, seed=seed, ignore_eos=True) for seed in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    with closing(EngineCore(args.plan, EngineOptions(kv_cache_tokens=CACHE_TOKENS))) as core:
        kernels = core.loop.executor._step
        texts = PROMPTS["chat"] + PROMPTS["crowd"]
        chats = [core.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts]
        for count in (1, 16):
            for temperature, top_p in SAMPLING:
                params = sampled(count, args.tokens, temperature, top_p)
                parts = step, between, sample, host = time_steps(core, kernels, chats[:count], params)
                print(
                    f"{count:2} at once, temperature {temperature}, top_p {top_p}: kernels {step:.1f} ms, "
                    f"sampling's {sample:.2f} ms, between kernels {between:.2f} ms, Python {host:.2f} ms. "
                    f"Outside the kernels {(between + host) / sum(parts):.1%}"
                )

        print("Host microseconds for each sequence, with `step` skipped and one row of real logits for all:")
        logits = core.loop.executor._logits
        logits[1:] = logits[0]
        for context in CONTEXTS:
            costs = []
            for count in (x for x in SEQUENCES if x * (context + args.tokens) <= CACHE_TOKENS):
                params = sampled(count, args.tokens, *SAMPLING[0])
                *_, host = time_steps(core, lambda *_: None, [[1] * context] * count, params)
                costs.append(f"{1e3 * host / count:4.0f} at {count}")
            print(f"context of {context:5,}: {', '.join(costs)}")


if __name__ == "__main__":
    main()
