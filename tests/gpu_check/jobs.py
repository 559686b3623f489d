"""The check's jobs. `check.py` runs each as `python jobs.py NAME PLAN SIZES`, and it prints its result as JSON."""

import json
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from random_weights import with_weights

from precast.runtime import Engine, SamplingParams
from precast.runtime.bench.profile import profile_plan
from precast.runtime.bench.roofline import measure_gpu_bandwidth
from precast.runtime.core.generation import is_last
from precast.runtime.engine_core import EngineCore, EngineOptions
from precast.runtime.plan.folder import Plan

# The most relative error of a row of logits, on average and at worst.
FLOAT_TOLERANCE = (0.01, 0.05)
QUANTIZED_TOLERANCE = (0.06, 0.5)  # int8 activations round either way, and a router may then choose another expert
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 0, "ignore_eos": True}
ROUNDS = 3


class Sizes(NamedTuple):
    """How much the jobs run. The emulator's test asks for far less."""

    text: int = 2400  # tokens that are compared: more than a step, and than a window
    batches: tuple = (1, 4, 16, 64, 256)
    context: int = 256  # of each sequence in a timed batch
    decode: int = 48
    prompts: tuple = (512, 2048, 8192)


def on_gpu(plan, **options):
    """Return an engine that has every layer on the GPU, or raise."""
    return closing(EngineCore(plan, EngineOptions(prefix_cache=False, gpu_layers=10**6, **options)))


def compare(plan, tokens, expected, tolerance, sizes):
    """Prefixes of one text run together, each then fed its own next tokens, so that prefill and decode mix."""
    errors = []

    def record(position, logits):
        error = np.linalg.norm(logits - expected[position]) / np.linalg.norm(expected[position])
        errors.append((float(np.nan_to_num(error, nan=9, posinf=9)), position))

    end = len(tokens) - 4
    mixes = [[end], [3, 20, end // 2, end], *([1 + i % 12 for i in range(batch)] for batch in sizes.batches[1:])]
    with on_gpu(plan, kv_cache_tokens=8192) as core:
        for lengths in mixes:
            generations = [core.prepare(tokens[:n], SamplingParams(max_tokens=4, ignore_eos=True)) for n in lengths]
            for generation, length in zip(generations, lengths, strict=True):
                generation.watch_logits(record, start=max(length - 300, 0))
                generation._choose = lambda _, may_end, own=generation.request.tokens: (tokens[len(own)], None)
            core.run_all(generations)
        agrees = samples_as_the_host_does(core, tokens[:9])
    mean, (worst, position) = float(np.mean([error for error, _ in errors])), max(errors)
    right = mean < tolerance[0] and worst < tolerance[1] and agrees
    return {"right": right, "mean error": mean, "worst error": worst, "at": position, "sampler agrees": agrees}


def samples_as_the_host_does(core, prompt):
    each = [{"temperature": 0, "ignore_eos": True}, {**SAMPLED, "top_k": 40, "frequency_penalty": 0.5}]
    on_device, on_host = ([core.prepare(prompt, SamplingParams(max_tokens=8, **x)) for x in each] for _ in range(2))
    for generation in on_host:
        generation.watch_logits(lambda *_: None, start=len(prompt) - 1)
    core.run_all(on_device)
    core.run_all(on_host)
    return [x.request.tokens for x in on_device] == [x.request.tokens for x in on_host]


def compare_with_the_cpu(plan, sizes):
    manifest = Plan(plan).manifest
    tokens = np.random.default_rng(0).integers(0, manifest.vocab_size, sizes.text).tolist()
    with Engine(plan, target="cpu") as engine:
        expected = engine.logits(tokens)
    tolerance = FLOAT_TOLERANCE if manifest.options["quant"] == "none" else QUANTIZED_TOLERANCE
    return compare(plan, tokens, expected, tolerance, sizes)


def small(plan, sizes):
    """Compare a small plan, which also runs its self-test, with logits from the build."""
    with np.load(f"{plan}.npz") as saved:
        return compare(plan, saved["tokens"].tolist(), saved["logits"], saved["tolerance"].tolist(), sizes)


def real(weightless, sizes):
    """Compare a few layers at a real model's shapes with the same plan's CPU target."""
    with with_weights(weightless) as plan:
        return compare_with_the_cpu(plan, sizes)


def sweep(weightless, sizes):
    """Compare and then profile one choice of tiles. Gives each step's milliseconds by kernel."""
    with with_weights(weightless) as plan:
        verdict = compare_with_the_cpu(plan, sizes._replace(text=min(sizes.text, 600)))
        steps = profile_plan(plan, EngineOptions(), sizes.prompts[len(sizes.prompts) // 2], sizes.batches).steps
    return verdict | {"ms": {f"{x.sequences} x {x.tokens}": {k.name: k.ms for k in x.kernels} for x in steps}}


def timed(weightless, sizes):
    """Time a whole model as a server runs it, with sampling. The figures are tokens a second."""
    with with_weights(weightless) as plan:
        target = Plan(plan).choose_target()
        bandwidth = measure_gpu_bandwidth(target.needs.gpu)
        with on_gpu(plan) as core:
            layout = core.plan.manifest.layouts[target.layout]
            token_bytes = layout.page_bytes / core.plan.manifest.page_size
            found = {"GB/s": bandwidth / 1e9, "decode": {}, "share of bandwidth": {}, "prefill": {}}
            for batch in sizes.batches:
                if seconds := decode_step_seconds(core, batch, sizes):
                    found["decode"][batch] = batch / seconds
                    step_bytes = layout.streamed_bytes + batch * sizes.context * token_bytes
                    found["share of bandwidth"][batch] = step_bytes / seconds / bandwidth
            for length in (length for length in sizes.prompts if length < core.cache_tokens):
                found["prefill"][length] = length / best_seconds(lambda n=length: core.run_all(requests(core, 1, n, 1)))
    return found


def requests(core, count, length, new_tokens):
    prompts = np.random.default_rng(0).integers(0, core.vocab_size, (count, length)).tolist()
    return [core.prepare(prompt, SamplingParams(max_tokens=new_tokens, **SAMPLED)) for prompt in prompts]


def decode_step_seconds(core, batch, sizes):
    """Return the median time between tokens while a whole batch decodes, or None if it does not fit."""
    limits = core.loop.executor.limits
    new_tokens = sizes.decode + 2 * -(-batch * sizes.context // limits.max_tokens)  # so that none ends too soon
    if batch > limits.max_sequences or batch * (sizes.context + new_tokens + 16) > core.cache_tokens:
        return None
    generations, times, ended = requests(core, batch, sizes.context, new_tokens), [], threading.Event()

    def listen(generation, event):
        if generation is generations[-1]:  # the last to start
            times.append(time.perf_counter())
            if is_last(event):
                ended.set()

    core.loop.submit(generations, listen)
    ended.wait()
    assert len(times) == new_tokens, core.loop.failure or "a request failed"
    return float(np.median(np.diff(times[: sizes.decode])))


def best_seconds(work):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def pytorch(weightless, sizes):
    """Time the same matmuls in bfloat16 and nothing else, as one graph: a ceiling for PyTorch."""
    import torch

    (layout,) = Plan(weightless).manifest.layouts.values()
    shapes = [weight.shape for weight in layout.weights if weight.packed and weight.streamed]
    matrices = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]

    def rate(tokens, head_rows):
        rows = [tokens] * (len(shapes) - 1) + [head_rows]
        inputs = {(n, shape[1]): None for n, shape in zip(rows, shapes, strict=True)}
        inputs = {shape: torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in inputs}

        def run():
            for n, matrix in zip(rows, matrices, strict=True):
                torch.nn.functional.linear(inputs[n, matrix.shape[1]], matrix)

        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        return tokens / best_seconds(lambda: (graph.replay(), torch.cuda.synchronize()))

    return {"decode": {n: rate(n, n) for n in sizes.batches}, "prefill": {n: rate(n, 1) for n in sizes.prompts}}


if __name__ == "__main__":
    name, path, given = sys.argv[1:]
    job = {job.__name__: job for job in (small, real, sweep, timed, pytorch)}[name]
    print(json.dumps(job(Path(path), Sizes(**json.loads(given)))))
