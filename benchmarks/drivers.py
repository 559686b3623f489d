"""Drive one engine for `speed.py`. Runs under that engine's own Python, so it imports nothing of the others.

    python drivers.py ENGINE FOLDER THREADS

A line of standard input is the number of prompts, their length, the tokens wanted of each, and then the prompts' ids.
The answer is the seconds until every prompt had a first token, the seconds after that, and the tokens made in those.
Every engine is greedy, ignores the end token, and has no prefix cache.
"""

import json
import sys
import time
from collections.abc import Callable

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


def answer(generate: Generate, line: str) -> str:
    number, length, count, *ids = map(int, line.split())
    prompts, marks = [ids[i * length : (i + 1) * length] for i in range(number)], []
    start = time.perf_counter()
    made = generate(prompts, count, lambda early: marks.append((time.perf_counter(), early)))
    end, ((first, early),) = time.perf_counter(), marks
    if made != number * count:
        raise SystemExit(f"{made} tokens were made where {number * count} were asked for")
    return f"{first - start} {end - first} {made - early}"


def main() -> None:
    engine, folder, threads = sys.argv[1:]
    generate = {"precast": precast, "openvino": openvino, "onnxruntime": onnxruntime}[engine](folder, int(threads))
    for line in sys.stdin:
        print(answer(generate, line), flush=True)


if __name__ == "__main__":
    main()
