"""On a GPU: compare small plans with their expected logits, then time large ones. Exits 1 if any logits are wrong.

It runs from the folder that `bundle.py` archives, and needs nothing installed. PyTorch is timed too if it is there.
"""

import argparse
import importlib.util
import json
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from precast.runtime import SamplingParams
from precast.runtime.bench.roofline import measure_gpu_bandwidth
from precast.runtime.engine_core import EngineCore, EngineOptions
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.manifest import FileInfo, Manifest

TOLERANCE = 0.025  # relative error of a row of logits
PREFILL_TOKENS, DECODE_TOKENS = 512, 128


def worst_error(plan):
    """Prefixes of one text run together, each then fed its own next tokens, so that prefill and decode mix."""
    with np.load(f"{plan}.npz") as saved:
        tokens, expected = saved["tokens"].tolist(), saved["logits"]
    errors = []

    def compare(position, logits):
        errors.append(np.linalg.norm(logits - expected[position]) / np.linalg.norm(expected[position]))

    with closing(EngineCore(plan, EngineOptions(kv_cache_tokens=4096, prefix_cache=False))) as core:
        for lengths in ([len(tokens) - 4], [3, 20, 290], range(1, 13)):
            generations = [core.prepare(tokens[:n], SamplingParams(max_tokens=4, ignore_eos=True)) for n in lengths]
            for generation in generations:
                generation.watch_logits(compare)
                generation._choose = lambda _, may_end, own=generation.request.tokens: (tokens[len(own)], None)
            require_success(core.complete(generations))
        greedy = [core.prepare(tokens[:9], SamplingParams(max_tokens=8, temperature=0, logprobs=n)) for n in (None, 0)]
        on_device, on_host = require_success(core.complete(greedy))
    return float(np.max(errors)) if on_device.token_ids == on_host.token_ids else float("inf")


def require_success(outcomes):
    outcomes = list(outcomes)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def give_weights(plan):
    """Random codes with small scales, so that activations stay finite. Returns the bytes that a step reads."""
    manifest = Manifest.decode((plan / "plan.json").read_bytes(), str(plan))
    (layout,) = manifest.layouts.values()
    last, random = layout.weights[-1].tensors[-1], np.random.default_rng(0)
    (plan / layout.file).parent.mkdir(exist_ok=True)
    stored = np.memmap(plan / layout.file, np.uint8, "w+", shape=last.offset + last.nbytes)
    noise = random.integers(0, 256, 1 << 22, np.uint8)
    for weight in layout.weights:
        for tensor in weight.tensors:
            content = stored[tensor.offset : tensor.offset + tensor.nbytes]
            if tensor.dtype.startswith("float"):
                content.view(tensor.dtype)[:] = {"fp8": 1e-4, "float32": 0.7}.get(weight.format, 0.015)
            else:
                content[:] = np.resize(noise & 0xFE if weight.format == "fp8" else noise, content.size)  # 0x7F is NaN
    files = {**manifest.files, layout.file: FileInfo.of(stored)}
    (plan / "plan.json").write_bytes(msgspec.structs.replace(manifest, files=files).encode())
    return layout.streamed_bytes


def best_seconds(work, rounds):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def time_plan(weightless, bandwidth, rounds):
    with tempfile.TemporaryDirectory() as folder:
        step_bytes = give_weights(plan := shutil.copytree(weightless, Path(folder) / "plan"))
        with closing(EngineCore(plan, EngineOptions(kv_cache_tokens=8192, prefix_cache=False))) as core:

            def rate(prompts, length, new_tokens):
                params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
                requests = ([core.prepare([i] * length, params) for i in range(prompts)] for _ in range(rounds))
                seconds = best_seconds(lambda: require_success(core.complete(next(requests))), rounds)
                return prompts * max(length, new_tokens) / seconds

            decode, prefill, batch = rate(1, 1, DECODE_TOKENS), rate(1, PREFILL_TOKENS, 1), rate(16, 1, DECODE_TOKENS)
    return {
        "decode": decode,
        "share of bandwidth": decode * step_bytes / bandwidth,
        "prefill": prefill,
        "16 at once": batch,
    }


def time_pytorch(weightless, rounds, device="cuda"):
    """The same matmuls in bfloat16 and nothing else, so a ceiling for PyTorch. On a GPU they run as one graph."""
    import torch

    (layout,) = Plan(weightless).manifest.layouts.values()
    shapes = [weight.shape for weight in layout.weights if weight.packed and weight.streamed]
    matrices = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]

    def rate(tokens, head_rows):
        rows = [tokens] * (len(shapes) - 1) + [head_rows]
        inputs = [
            torch.randn(n, shape[1], dtype=torch.bfloat16, device=device) for n, shape in zip(rows, shapes, strict=True)
        ]

        def run():
            for x, matrix in zip(inputs, matrices, strict=True):
                torch.nn.functional.linear(x, matrix)

        run()
        if device == "cpu":
            return tokens / best_seconds(run, rounds)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        return tokens / best_seconds(lambda: (graph.replay(), torch.cuda.synchronize()), rounds)

    return {"decode": rate(1, 1), "prefill": rate(PREFILL_TOKENS, 1), "16 at once": rate(16, 16)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(arguments)
    small = sorted(path.with_suffix("") for path in args.folder.glob("small/*.npz"))
    target = Plan(small[0]).choose_target()
    errors = {plan.name: worst_error(plan) for plan in small}
    right = all(error < TOLERANCE for error in errors.values())
    print(
        json.dumps({"target": target.name, "logits": "right" if right else "WRONG", "worst error": errors}), flush=True
    )
    if not right:
        return 1
    bandwidth, large = measure_gpu_bandwidth(target.needs.gpu), sorted(args.folder.glob("large/*"))
    print(json.dumps({"bandwidth GB/s": bandwidth / 1e9}), flush=True)
    for plan in large:
        print(json.dumps({f"{plan.name} tokens/s": time_plan(plan, bandwidth, args.rounds)}), flush=True)
    if importlib.util.find_spec("torch"):
        print(json.dumps({"PyTorch bfloat16 matmuls alone, tokens/s": time_pytorch(large[0], args.rounds)}))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
