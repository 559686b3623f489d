"""The speed of speculative decoding over plain decoding, on the prompts of data/speculation.toml."""

import argparse
import time
import tomllib
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from threading import Condition, Semaphore

from precast.runtime import Piece, SamplingParams
from precast.runtime.core.generation import Event, Generation, is_last
from precast.runtime.engine_client import EngineOptions
from precast.runtime.engine_core import EngineCore

TOKENS_A_TURN = 8
SETTLE_SECONDS = 0.002  # lets the last engine's threads stop spinning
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
    drafted: int
    accepted: int


class Turns:
    """Lets one engine run at a time, each on a clock of its own. Short turns give them all the same noise."""

    def __init__(self, modes: Iterable[str]) -> None:
        self._queue, self._changed = deque(modes), Condition()
        self._used, self._since = dict.fromkeys(self._queue, 0.0), 0.0

    def take(self, mode: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue[0] == mode)
        time.sleep(SETTLE_SECONDS)
        self._since = time.perf_counter()

    def now(self) -> float:
        """Return the time on the clock of the one whose turn it is."""
        return self._used[self._queue[0]] + time.perf_counter() - self._since

    def give(self, *, again: bool) -> None:
        with self._changed:
            self._used[self._queue[0]] = self.now()
            self._queue.rotate(-1)
            if not again:
                self._queue.pop()
            self._changed.notify_all()


def run_batch(core: EngineCore, mode: str, prompts: list[str], params: SamplingParams, turns: Turns) -> Run:
    scheduler, finished, pieces = core.loop.scheduler, Semaphore(0), count(1)
    chats = [core.tokenizer.encode_chat([{"role": "user", "content": prompt}]) for prompt in prompts]
    generations = [core.prepare(chat, params) for chat in chats]
    firsts: dict[Generation, float] = {}

    def listen(generation: Generation, event: Event) -> None:
        assert isinstance(event, Piece), event
        firsts.setdefault(generation, turns.now())
        if next(pieces) % (TOKENS_A_TURN * len(prompts)) == 0:
            turns.give(again=True)
            turns.take(mode)
        if is_last(event):
            finished.release()

    drafted_before = scheduler.num_draft_tokens
    accepted_before = scheduler.num_accepted_tokens
    turns.take(mode)
    core.loop.submit(generations, listen)
    for _ in generations:
        finished.acquire()
    end, started = turns.now(), max(firsts.values())
    turns.give(again=False)
    replies = [generation.request.tokens[generation.num_prompt_tokens :] for generation in generations]
    drafted = scheduler.num_draft_tokens - drafted_before
    accepted = scheduler.num_accepted_tokens - accepted_before
    return Run(replies, started, end - started, drafted, accepted)


def run_by_turns(cores: dict[str, EngineCore], prompts: list[str], params: SamplingParams) -> dict[str, Run]:
    turns = Turns(cores)
    with ThreadPoolExecutor(len(cores)) as threads:
        futures = {mode: threads.submit(run_batch, core, mode, prompts, params, turns) for mode, core in cores.items()}
    runs = {mode: future.result() for mode, future in futures.items()}
    if changed := [mode for mode, run in runs.items() if run.replies != runs["plain"].replies]:
        raise SystemExit(f"{changed[0]} changed the reply to {prompts[0]!r}")
    return runs


def report(case: str, batches: list[dict[str, Run]]) -> None:
    def total(mode: str, *fields: str) -> float:
        return sum(getattr(batch[mode], field) for batch in batches for field in fields)

    decoding, whole = ["decode_seconds"], ["prompt_seconds", "decode_seconds"]
    for mode in batches[0]:
        tokens = sum(len(reply) for batch in batches for reply in batch[mode].replies)
        gains = [total("plain", *fields) / total(mode, *fields) for fields in (decoding, whole)]
        print(
            f"{case:11} {mode:6} {tokens:6} {total(mode, *whole):8.1f} {gains[0]:8.2f}x {gains[1]:15.2f}x  "
            f"{total(mode, 'accepted')} of {total(mode, 'drafted')}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan")
    parser.add_argument("draft")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=["ngram", "draft", "both"], default=["ngram", "draft"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    ngram, draft = {"speculate": "ngram"}, {"draft": args.draft}
    options = {"plain": {}, "ngram": ngram, "draft": draft, "both": ngram | draft}
    with ExitStack() as stack:
        cores = {
            mode: stack.enter_context(
                closing(EngineCore(args.plan, EngineOptions(prefix_cache=False, **options[mode])))
            )
            for mode in ("plain", *args.modes)
        }
        run_by_turns(cores, ["Hello."], SamplingParams(max_tokens=2, temperature=0))
        print("case        mode   tokens  seconds  decoding  with the prompt  draft tokens accepted")
        for case in args.cases:
            batches, params = CASES[case]
            report(case, [run_by_turns(cores, batch, params) for batch in batches * args.rounds])


if __name__ == "__main__":
    main()
