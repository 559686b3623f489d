"""Sixteen requests over four rank-16 adapters on every projection, beside the same requests to the base.

The adapters are random, since their values do not affect the time. The two kinds of batch take turns on one engine.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from precast.runtime import Engine, SamplingParams
from precast.runtime.plan.folder import Plan
from precast.runtime.plan.modules import read_matmuls

REQUESTS, ADAPTERS, RANK = 16, 4, 16


def write_adapter(folder: Path, plan: Plan, random: np.random.Generator) -> int:
    """Save an adapter as peft does, and return its number of weights."""
    shapes = {}
    for matmul in read_matmuls(plan):
        for rows in (rows for rows in matmul.modules if rows and rows.name != "lm_head"):
            shapes[f"base_model.model.{rows.name}.lora_A.weight"] = (RANK, matmul.inputs)
            shapes[f"base_model.model.{rows.name}.lora_B.weight"] = (rows.outputs, RANK)
    tensors = {name: 0.02 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return sum(tensor.size for tensor in tensors.values())


def time_batch(engine: Engine, prompts: list[list[int]], names: list[str | None], tokens: int) -> tuple[float, float]:
    """Return the seconds and the CPU seconds that a batch takes, prompts included."""
    params = [SamplingParams(lora=name, max_tokens=tokens, temperature=0, ignore_eos=True) for name in names]
    start = time.perf_counter()
    cpu_start = time.process_time()
    engine.generate(prompts, params)
    return time.perf_counter() - start, time.process_time() - cpu_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=48)
    args = parser.parse_args()
    plan = Plan(args.plan)
    random = np.random.default_rng(0)
    prompts = random.integers(0, plan.manifest.vocab_size, (REQUESTS, args.prompt_tokens)).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {f"adapter{number}": Path(scratch, str(number)) for number in range(ADAPTERS)}
        weights = sum(write_adapter(folder, plan, random) for folder in folders.values())
        engine = Engine(args.plan, lora=folders, threads=args.threads, prefix_cache=False)
    streamed = plan.manifest.layouts["panels"].streamed_bytes
    print(f"A step reads {streamed / 2**20:.0f} MiB of the base, and {2 * weights / 2**20:.0f} MiB of the adapters.")
    print(f"Were memory the only limit, they would keep {streamed / (streamed + 2 * weights):.2f} of its throughput.")
    batches: list[list[str | None]] = [[None] * REQUESTS, [*folders] * (REQUESTS // ADAPTERS)]
    with engine:
        time_batch(engine, [prompt[:1] for prompt in prompts], batches[1], 1)
        rounds = [[time_batch(engine, prompts, x, args.new_tokens) for x in batches] for _ in range(args.rounds)]
    for kind, clock in enumerate(("second", "CPU second")):
        rates = [[REQUESTS * args.new_tokens / times[kind] for times in pair] for pair in rounds]
        base, adapted = (statistics.median(own) for own in zip(*rates, strict=True))
        ratios = sorted(mixed / plain for plain, mixed in rates)
        print(
            f"Tokens a {clock}: {base:.1f} for the base and {adapted:.1f} with adapters, which keep "
            f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})."
        )


if __name__ == "__main__":
    main()
