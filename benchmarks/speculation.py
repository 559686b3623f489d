"""The speed of speculative decoding over plain decoding, on the prompts of data/speculation.toml."""

import argparse
import time
import tomllib
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from threading import Semaphore

from precast.runtime import Piece, SamplingParams
from precast.runtime.core import Core, EngineOptions
from precast.runtime.generation import Event, Generation, is_last

PROMPTS = tomllib.loads((Path(__file__).parent / "data/speculation.toml").read_text())
CASES = {  # the batches of each, and their sampling
    "editing": ([[prompt] for prompt in PROMPTS["editing"]], SamplingParams(max_tokens=160, temperature=0)),
    "chat": ([[prompt] for prompt in PROMPTS["chat"]], SamplingParams(max_tokens=96, temperature=0)),
    "sampled": (
        [[prompt] for prompt in PROMPTS["chat"][:2]],
        SamplingParams(max_tokens=96, temperature=0.8, top_p=0.95, seed=0),
    ),
    "hostile": (
        [[prompt] for prompt in PROMPTS["hostile"]],
        SamplingParams(max_tokens=64, temperature=2, seed=0, ignore_eos=True),
    ),
    "16-at-once": ([PROMPTS["chat"] + PROMPTS["crowd"]] * 2, SamplingParams(max_tokens=32, temperature=0)),
}


@dataclass(frozen=True)
class Run:
    replies: list[list[int]]
    prompt_seconds: float  # until every prompt has its first token
    decode_seconds: float
    guesses: int
    right: int


def run_batch(core: Core, prompts: list[str], params: SamplingParams) -> Run:
    scheduler, finished = core.loop.scheduler, Semaphore(0)
    chats = [core.tokenizer.encode_chat([{"role": "user", "content": prompt}]) for prompt in prompts]
    generations = [core.prepare(chat, params) for chat in chats]
    firsts: dict[Generation, float] = {}

    def listen(generation: Generation, event: Event) -> None:
        assert isinstance(event, Piece), event
        firsts.setdefault(generation, time.perf_counter())
        if is_last(event):
            finished.release()

    guesses, right, start = scheduler.num_guesses, scheduler.num_right_guesses, time.perf_counter()
    core.loop.submit(generations, listen)
    for _ in generations:
        finished.acquire()
    end, started = time.perf_counter(), max(firsts.values())
    replies = [generation.request.tokens[generation.num_prompt_tokens :] for generation in generations]
    guesses, right = scheduler.num_guesses - guesses, scheduler.num_right_guesses - right
    return Run(replies, started - start, end - started, guesses, right)


def best_runs(cores: dict[str, Core], prompts: list[str], params: SamplingParams, rounds: int) -> dict[str, Run]:
    """The modes take turns, forwards and then backwards."""
    runs: dict[str, list[Run]] = {mode: [] for mode in cores}
    for number in range(rounds):
        for mode in list(cores)[:: -1 if number % 2 else 1]:
            runs[mode].append(run_batch(cores[mode], prompts, params))
            if runs[mode][-1].replies != runs["plain"][0].replies:
                raise SystemExit(f"{mode} changed the reply to {prompts[0]!r}")
    return {mode: min(own, key=lambda run: run.prompt_seconds + run.decode_seconds) for mode, own in runs.items()}


def report(case: str, batches: list[dict[str, Run]]) -> None:
    def total(mode: str, *fields: str) -> float:
        return sum(getattr(batch[mode], field) for batch in batches for field in fields)

    decoding, whole = ["decode_seconds"], ["prompt_seconds", "decode_seconds"]
    for mode in batches[0]:
        tokens = sum(len(reply) for batch in batches for reply in batch[mode].replies)
        gains = [total("plain", *fields) / total(mode, *fields) for fields in (decoding, whole)]
        print(
            f"{case:11} {mode:6} {tokens:6} {total(mode, *whole):8.1f} {gains[0]:8.2f}x {gains[1]:15.2f}x  "
            f"{total(mode, 'right')} of {total(mode, 'guesses')}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("draft")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=["ngram", "draft", "both"], default=["ngram", "draft"])
    parser.add_argument("--rounds", type=int, default=4, help="each mode gets its best of these on each batch")
    args = parser.parse_args()
    ngram, draft = {"speculate": "ngram"}, {"draft": args.draft}
    options = {"plain": {}, "ngram": ngram, "draft": draft, "both": ngram | draft}
    with ExitStack() as stack:
        cores = {
            mode: stack.enter_context(closing(Core(args.plan, EngineOptions(prefix_cache=False, **options[mode]))))
            for mode in ("plain", *args.modes)
        }
        for core in cores.values():
            run_batch(core, ["Hello."], SamplingParams(max_tokens=2, temperature=0))
        print("case        mode   tokens  seconds  decoding  with the prompt  guesses right")
        for case in args.cases:
            batches, params = CASES[case]
            report(case, [best_runs(cores, batch, params, args.rounds) for batch in batches])


if __name__ == "__main__":
    main()
