"""Drive one engine for `speed.py` or `quality.py`. It runs under that engine's own Python.

    python drivers.py ENGINE FOLDER THREADS

A line of standard input is the number of prompts, their length, the tokens wanted of each, and then the prompts' ids.
The answer is the seconds until every prompt had a first token, the seconds after that, and the tokens made in those.
Every engine is greedy, ignores the end token, and has no prefix cache.

A line that starts with 0 has one prompt, and asks a peer for the logits of its last tokens, as the bytes of float32.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

Mark = Callable[[int], None]
"""Called once every prompt has a first token, with the number of tokens made so far."""

Generate = Callable[[list[list[int]], int, Mark], int]
"""Returns how many tokens were made in all."""


def precast(folder: str, threads: int) -> Generate:
    from precast.runtime import Engine, SamplingParams

    engine = Engine(folder, threads=threads, prefix_cache=False)
    scheduler = engine._core.loop.scheduler
    commit = scheduler.commit

    def generate(prompts: list[list[int]], count: int, mark: Mark) -> int:
        made, started = 0, set()

        def watched_commit(chunks: list) -> None:
            nonlocal made
            commit(chunks)
            made += sum(chunk.num_logits for chunk in chunks)
            started.update(chunk.request for chunk in chunks if chunk.num_logits)
            if len(started) == len(prompts):
                scheduler.commit = commit
                mark(made)

        scheduler.commit = watched_commit
        params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)
        return sum(len(done.token_ids) for done in engine.generate(prompts, params))

    return generate


def openvino(folder: str, threads: int) -> Generate:
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.cache_size, scheduler.max_num_batched_tokens = False, 1, 512
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})

    def generate(prompts: list[list[int]], count: int, mark: Mark) -> int:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, do_sample=False)
        handles = [pipeline.add_request(i, ov.Tensor(np.array([x], np.int64)), config) for i, x in enumerate(prompts)]

        def count_new() -> int:
            made = 0
            for handle in handles:
                while handle.can_read():
                    made += sum(len(output.generated_ids) for output in handle.read().values())
            return made

        while not all(handle.can_read() for handle in handles):
            pipeline.step()
        mark(early := count_new())
        while pipeline.has_non_finished_requests():
            pipeline.step()
        return early + count_new()

    return generate


def onnxruntime(folder: str, threads: int) -> Generate:
    import numpy as np
    import onnxruntime_genai as genai

    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    genai.Tokenizer(model)  # part of a start, as it is for the others

    def generate(prompts: list[list[int]], count: int, mark: Mark) -> int:
        length = len(prompts[0]) + count
        params = genai.GeneratorParams(model)
        params.set_search_options(do_sample=False, min_length=length, max_length=length, batch_size=len(prompts))
        generator = genai.Generator(model, params)
        generator.append_tokens(np.array(prompts, np.int32))
        generator.generate_next_token()
        mark(len(prompts))
        for _ in range(count - 1):
            generator.generate_next_token()
        return sum(len(generator.get_sequence(i)) - len(prompt) for i, prompt in enumerate(prompts))

    return generate


@cache
def openvino_model(folder: str) -> Any:
    import openvino as ov

    return ov.Core().compile_model(f"{folder}/openvino_model.xml", "CPU")


def openvino_logits(folder: str, prompt: list[int]) -> Any:
    """GenAI's pipeline gives no logits, so this runs the model under it."""
    import numpy as np

    ids = np.array([prompt])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    return openvino_model(folder).create_infer_request().infer(feed | {"beam_idx": np.zeros(1, np.int32)})[0][0]


def onnxruntime_logits(folder: str, prompt: list[int], count: int) -> Any:
    """Its model keeps only a step's last row of logits, so the tokens that are scored go in one at a time."""
    import numpy as np
    import onnxruntime_genai as genai

    model = genai.Model(folder)
    params = genai.GeneratorParams(model)
    params.set_search_options(max_length=len(prompt) + 1)
    generator = genai.Generator(model, params)
    generator.append_tokens(np.array([prompt[:-count]], np.int32))
    rows = []
    for token in prompt[-count:]:
        generator.append_tokens(np.array([[token]], np.int32))
        rows.append(generator.get_logits().ravel().copy())
    return np.array(rows)


def time_prompts(generate: Generate, prompts: list[list[int]], count: int) -> str:
    marks = []
    start = time.perf_counter()
    made = generate(prompts, count, lambda early: marks.append((time.perf_counter(), early)))
    end = time.perf_counter()
    ((first, early),) = marks
    if made != len(prompts) * count:
        raise SystemExit(f"{made} tokens were made where {len(prompts) * count} were asked for")
    return f"{first - start} {end - first} {made - early}"


def main() -> None:
    engine, folder, threads = sys.argv[1:]
    load = cache({"precast": precast, "openvino": openvino, "onnxruntime": onnxruntime}[engine])
    for line in sys.stdin:
        number, length, count, *ids = map(int, line.split())
        if number:
            prompts = [ids[i * length : (i + 1) * length] for i in range(number)]
            print(time_prompts(load(folder, int(threads)), prompts, count), flush=True)
        else:
            logits = openvino_logits(folder, ids) if engine == "openvino" else onnxruntime_logits(folder, ids, count)
            sys.stdout.buffer.write(logits[-count:].astype("float32").tobytes())


if __name__ == "__main__":
    main()
