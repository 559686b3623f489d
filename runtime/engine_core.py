"""A running plan: what `Engine`, the server and the commands share."""

import functools
import os
import queue
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np

from precast.runtime.core.generation import Event, Generation, is_last
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.params import SamplingParams, check_number, has_format, with_defaults
from precast.runtime.plan.folder import Plan
from precast.runtime.results import Completion, Piece, join_pieces
from precast.runtime.sampling.penalties import Bias
from precast.runtime.sampling.sampler import Sampler
from precast.runtime.system import hardware
from precast.runtime.text.tokenizer import ChatPrompt, Tokenizer

if TYPE_CHECKING:
    from precast.runtime.loading import Loadable
    from precast.runtime.text.grammar import GrammarCompiler

Prompt = str | Sequence[int]

MAX_THREADS = 1024
MAX_CACHE_TOKENS = 2**27


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """See `Engine`."""

    target: str | None = None
    threads: int | None = None
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    prefix_cache: bool = True
    speculate: str | None = None
    draft: str | os.PathLike[str] | None = None


class EngineCore:
    """Loads a plan, checks requests against it, and runs them on its `loop`."""

    def __init__(self, path: str | os.PathLike[str], options: EngineOptions) -> None:
        self.plan = Plan(path)
        manifest = self.plan.manifest
        limits = {"threads": MAX_THREADS, "max_context": manifest.max_context, "kv_cache_tokens": MAX_CACHE_TOKENS}
        for name, limit in limits.items():
            if (value := getattr(options, name)) is not None:
                check_number(name, value, Integral, 1, limit)
        if options.speculate not in (None, "ngram"):
            raise OptionError(
                f"speculate must be 'ngram', not {options.speculate!r}. For a draft model, give its plan as draft.",
                field="speculate",
            )
        if not isinstance(options.draft, str | os.PathLike | None):
            raise OptionError(f"draft must be the path of a plan, not {options.draft!r}.", field="draft")
        self.target = self.plan.choose_target(options.target)
        self.vocabulary = manifest.vocab_size
        self.max_context = options.max_context or manifest.max_context
        self.threads = options.threads or hardware.usable_cpus()
        # Reading the tokenizer is the longest part of a start, and lets go of the GIL: TVM is imported meanwhile.
        with ThreadPoolExecutor(1, "precast-tokenizer") as background, ExitStack() as on_failure:
            tokenizer = background.submit(Tokenizer, self.plan.tokenizer_files())
            from precast.runtime.executor.sample import load_sample_kernel
            from precast.runtime.loading import start_loop

            draft = (
                None if options.draft is None else self._open_draft(options.draft, options.target, tokenizer.result())
            )
            self.loop = start_loop(
                (self.plan, self.target),
                draft,
                threads=self.threads,
                cache_tokens=options.kv_cache_tokens,
                prefix_cache=options.prefix_cache,
                ngram=options.speculate == "ngram",
            )
            on_failure.callback(self.loop.close)
            self._sample_kernel = load_sample_kernel(self.plan, self.target)
            self.tokenizer = tokenizer.result()
            on_failure.pop_all()
        self.cache_tokens = self.loop.executor.num_pages * manifest.page_size

    def prepare(
        self, prompt: Prompt, params: SamplingParams, *, tier: str = "default", default_max_tokens: int | None = None
    ) -> Generation:
        """Return a request that is known to be able to finish, or else raise an `OptionError`."""
        return next(self.prepare_all([prompt], params, tier=tier, default_max_tokens=default_max_tokens))

    def prepare_all(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        *,
        n: int = 1,
        tier: str = "default",
        owner: bytes = b"",
        default_max_tokens: int | None = None,
    ) -> Iterator[Generation]:
        """Yield `n` requests for each prompt, with consecutive seeds. What they share is checked and stored once."""
        self.check_tokens(list(params.logit_bias or ()), "logit_bias")
        bias = Bias.of(params)
        constraint = self.grammars.compile_format(params) if has_format(params) else None
        params = with_defaults(replace(params, logit_bias=None), self.tokenizer.defaults)
        choices = [params if params.seed is None else replace(params, seed=params.seed + i) for i in range(n)]
        for prompt in prompts:
            tokens = self._prompt_tokens(prompt)
            max_tokens = self._reply_limit(len(tokens), params.max_tokens)
            if params.max_tokens is None and default_max_tokens:
                max_tokens = min(max_tokens, default_max_tokens)
            for own in choices:
                sampler = Sampler(own, tokens, self._sample_kernel, bias)
                generation = Generation(
                    tokens.copy(),
                    own,
                    self.tokenizer,
                    max_tokens=max_tokens,
                    tier=tier,
                    owner=owner,
                    sampler=sampler,
                    starts_text=isinstance(prompt, ChatPrompt),
                )
                generation.constraint = constraint.copy() if constraint else None
                yield generation

    @functools.cached_property
    def grammars(self) -> "GrammarCompiler":
        """Made on first use, since it reads the whole vocabulary."""
        from precast.runtime.text.grammar import GrammarCompiler

        return GrammarCompiler(self.tokenizer, self.vocabulary)

    def check_tokens(self, tokens: Sequence[int], field: str) -> list[int]:
        """A list of ids that are all in the vocabulary: the kernels index by them unchecked."""
        if isinstance(tokens, bytes) or not isinstance(tokens, Sequence | np.ndarray):
            raise OptionError(f"{field} must be text or a list of token ids, not {type(tokens).__name__}.", field=field)
        if {*map(type, tokens)} == {int} and min(tokens) >= 0 and max(tokens) < self.vocabulary:
            return list(tokens)
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < self.vocabulary:
                raise OptionError(
                    f"{field} holds {token!r}; token ids run from 0 to {self.vocabulary - 1}.", field=field
                )
        return [int(token) for token in tokens]

    def stream(self, generation: Generation) -> Generator[Piece, None, None]:
        """Run a request, and yield its pieces as they come. Closing this cancels it."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        try:
            self.loop.submit([generation], lambda _, event: events.put(event))
            while isinstance(event := events.get(), Piece):
                yield event
                if event.finish_reason:
                    return
                self.loop.require_own_process()
            raise event
        finally:
            self.loop.cancel([generation])

    def complete(self, generations: Sequence[Generation]) -> Generator[Completion | PrecastError, None, None]:
        """Run requests together, and yield each one's outcome in the order given, as soon as it is known."""
        pieces: dict[Generation, list[Piece]] = {generation: [] for generation in generations}
        outcomes: dict[Generation, Completion | PrecastError] = {}
        finished: queue.SimpleQueue[tuple[Generation, Event]] = queue.SimpleQueue()

        def collect(generation: Generation, event: Event) -> None:
            if isinstance(event, Piece):
                pieces[generation].append(event)
            if is_last(event):  # waking the caller for every token would take a core from the kernels
                finished.put((generation, event))

        try:
            self.loop.submit(generations, collect)
            for wanted in generations:
                while wanted not in outcomes:
                    done, event = finished.get()
                    counts = done.num_prompt_tokens, done.num_cached_tokens
                    outcomes[done] = join_pieces(pieces.pop(done), *counts) if isinstance(event, Piece) else event
                yield outcomes.pop(wanted)
        finally:
            self.loop.cancel(generations)

    def close(self) -> None:
        """End the threads and give back the memory."""
        self.loop.close()

    def _open_draft(self, path: str | os.PathLike[str], target: str | None, tokenizer: Tokenizer) -> "Loadable":
        from precast.runtime.speculation.draft import require_same_tokens

        require_same_tokens(draft := Plan(path), self.plan, tokenizer)
        return draft, draft.choose_target(target)

    def _prompt_tokens(self, prompt: Prompt) -> list[int]:
        tokens = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if isinstance(tokens, list):
            self._reply_limit(len(tokens), 0)  # before looking at each of what may be millions
        if not (tokens := self.check_tokens(tokens, "prompt")):
            raise OptionError("The prompt is empty. Give at least one token.", field="prompt")
        return tokens

    def _reply_limit(self, prompt_tokens: int, asked: int | None) -> int:
        room = self.max_context - prompt_tokens
        if room < (0 if asked == 0 else 1):
            raise OptionError(
                f"The prompt has {prompt_tokens:,} tokens, and the context holds {self.max_context:,} with the reply. "
                "Shorten the prompt, or raise --max-context if the model allows more.",
                field="prompt",
            )
        limit = room if asked is None else min(asked, room)
        cache_room = self.cache_tokens - prompt_tokens + 1  # the last token is never computed
        if cache_room < 1 or (asked is not None and limit > cache_room):
            raise OptionError(
                f"The prompt's {prompt_tokens:,} tokens and a reply of {limit if asked else 1:,} do not fit the KV "
                f"cache of {self.cache_tokens:,}. Ask for less, or raise --kv-cache-tokens.",
                field="prompt" if cache_room < 1 else "max_tokens",
            )
        return min(limit, cache_room)
