"""Drive one engine for `speed.py`. Runs under that engine's own Python, so it imports nothing of the others.

    python drivers.py ENGINE FOLDER THREADS

Each line of standard input is a JSON `[prompts, new tokens]`, and is answered with the seconds that it took.
Every engine is greedy, ignores the end token, and has no prefix cache.
"""

import json
import sys
import time
from collections.abc import Callable

Generate = Callable[[list[list[int]], int], list[int]]
"""Returns how many tokens each prompt got."""


def precast(folder: str, threads: int) -> Generate:
    from precast.runtime import Engine, SamplingParams

    engine = Engine(folder, threads=threads, prefix_cache=False)

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        return [len(done.token_ids) for done in engine.generate(prompts, params)]

    return generate


def openvino(folder: str, threads: int) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.cache_size, scheduler.max_num_batched_tokens = False, 1, 512
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, do_sample=False)
        tensors = [ov.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        return [len(done.m_generation_ids[0]) for done in pipeline.generate(tensors, [config] * len(prompts))]

    return generate


def onnxruntime(folder: str, threads: int) -> Generate:
    import numpy as np
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    genai.Tokenizer(model)  # part of a start, as it is for the others

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        length = len(prompts[0]) + count
        params = genai.GeneratorParams(model)
        params.set_search_options(do_sample=False, min_length=length, max_length=length, batch_size=len(prompts))
        generator = genai.Generator(model, params)
        generator.append_tokens(np.array(prompts, np.int32))
        for _ in range(count):
            generator.generate_next_token()
        return [len(generator.get_sequence(i)) - len(prompt) for i, prompt in enumerate(prompts)]

    return generate


def main() -> None:
    engine, folder, threads = sys.argv[1:]
    generate = {"precast": precast, "openvino": openvino, "onnxruntime": onnxruntime}[engine](folder, int(threads))
    for line in sys.stdin:
        prompts, count = json.loads(line)
        start = time.perf_counter()
        counts = generate(prompts, count)
        seconds = time.perf_counter() - start
        if counts != [count] * len(prompts):
            raise SystemExit(f"{engine} made {counts} tokens where {count} were asked for")
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
