"""The speed of speculative decoding over plain decoding, on the prompts of data/speculation.toml."""

import argparse
import time
import tomllib
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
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
    "16-at-once": ([PROMPTS["chat"] + PROMPTS["crowd"]], SamplingParams(max_tokens=48, temperature=0)),
}


@dataclass
class Tally:
    replies: list[list[int]] = field(default_factory=list)
    seconds: float = 0
    decode_seconds: float = 0  # from when every prompt has its first token
    guesses: int = 0
    right: int = 0


def run_batch(core: Core, prompts: list[str], params: SamplingParams, tally: Tally) -> None:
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
    end = time.perf_counter()
    tally.replies += [generation.request.tokens[generation.num_prompt_tokens :] for generation in generations]
    tally.seconds += end - start
    tally.decode_seconds += end - max(firsts.values())
    tally.guesses += scheduler.num_guesses - guesses
    tally.right += scheduler.num_right_guesses - right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("draft")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=["ngram", "draft", "both"], default=["ngram", "draft"])
    args = parser.parse_args()
    ngram, draft = {"speculate": "ngram"}, {"draft": args.draft}
    options = {"plain": {}, "ngram": ngram, "draft": draft, "both": ngram | draft}
    with ExitStack() as stack:
        cores = {
            mode: stack.enter_context(closing(Core(args.plan, EngineOptions(prefix_cache=False, **options[mode]))))
            for mode in ("plain", *args.modes)
        }
        for core in cores.values():
            run_batch(core, ["Hello."], SamplingParams(max_tokens=2, temperature=0), Tally())
        print("case        mode   tokens  seconds  decoding  with the prompt  guesses right")
        for case in args.cases:
            (batches, params), tallies = CASES[case], {mode: Tally() for mode in cores}
            for number, batch in enumerate(batches):
                for mode in list(cores)[:: -1 if number % 2 else 1]:
                    run_batch(cores[mode], batch, params, tallies[mode])
            plain = tallies["plain"]
            for mode, tally in tallies.items():
                if tally.replies != plain.replies:
                    raise SystemExit(f"{mode} changed a reply in {case}")
                print(
                    f"{case:11} {mode:6} {sum(map(len, tally.replies)):6} {tally.seconds:8.1f} "
                    f"{plain.decode_seconds / tally.decode_seconds:8.2f}x {plain.seconds / tally.seconds:15.2f}x  "
                    f"{tally.right} of {tally.guesses}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
