"""The Python API for running a plan."""

import os
import weakref
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from precast.runtime.core.generation import Generation
from precast.runtime.engine_core import EngineCore, EngineOptions, Prompt
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.params import SamplingParams
from precast.runtime.results import Completion, Piece
from precast.runtime.text.tokenizer import Message, is_conversation


class Engine:
    """A loaded plan. Any number of threads may call it at once, and their requests share its steps.

    Args:
        plan: The folder that `precast compile` wrote.
        target: Which of the plan's targets to run. By default, the fastest that this machine can.
        threads: By default, the physical cores that this process may use.
        max_context: The most tokens in a prompt and its reply. By default, the plan's limit.
        kv_cache_tokens: Room for all running requests together. It takes memory only as it fills.
        prefix_cache: Whether to reuse the work on earlier prompts that begin the same way.
        speculate: "ngram" guesses the next tokens from earlier text, which speeds up replies that repeat it.
        draft: The plan of a smaller model with the same vocabulary, to guess the next tokens. No guess changes a reply.
    """

    def __init__(
        self,
        plan: str | os.PathLike[str],
        *,
        target: str | None = None,
        threads: int | None = None,
        max_context: int | None = None,
        kv_cache_tokens: int | None = None,
        prefix_cache: bool = True,
        speculate: str | None = None,
        draft: str | os.PathLike[str] | None = None,
    ) -> None:
        options = EngineOptions(
            target=target,
            threads=threads,
            max_context=max_context,
            kv_cache_tokens=kv_cache_tokens,
            prefix_cache=prefix_cache,
            speculate=speculate,
            draft=draft,
        )
        self._opened = EngineCore(plan, options)
        self._close = weakref.finalize(self, self._opened.close)

    def generate(
        self, prompts: str | Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """Continue each prompt, text or token ids, with no chat template. `params` is for all, or one for each."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise OptionError(f"There are {len(prompts)} prompts and {len(each)} params; give one for each, or one.")
        return self._complete([self._core.prepare(prompt, own) for prompt, own in zip(prompts, each, strict=True)])

    def chat(self, messages: Sequence[Message], params: SamplingParams | None = None) -> Completion:
        """The assistant's reply to a conversation."""
        prompt = self._core.tokenizer.encode_chat(messages)
        return self._complete([self._core.prepare(prompt, params or SamplingParams())])[0]

    def stream(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None = None
    ) -> Generator[Piece, None, None]:
        """The reply to text, token ids or a conversation, as it is made. Closing the generator cancels it."""
        given: Any = prompt
        if is_conversation(prompt):
            given = self._core.tokenizer.encode_chat(given)
        return self._pieces(self._core.prepare(given, params or SamplingParams()))

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The raw logits after each token of a prompt: [tokens, vocabulary]."""
        generation = self._core.prepare(prompt, SamplingParams(max_tokens=0))
        rows = np.empty((generation.num_prompt_tokens, self._core.vocabulary), np.float32)
        generation.watch_logits(rows.__setitem__)
        self._complete([generation])
        return rows

    def close(self) -> None:
        """End the engine's threads and give back its memory. Unfinished requests raise `EngineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _core(self) -> EngineCore:
        self._opened.loop.require_own_process()  # before the tokenizer, whose threads a fork loses too
        return self._opened

    def _complete(self, generations: list[Generation]) -> list[Completion]:
        completions = []
        with closing(self._core.complete(generations)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, PrecastError):
                    raise outcome
                completions.append(outcome)
        return completions

    def _pieces(self, generation: Generation) -> Generator[Piece, None, None]:
        with closing(self._core.stream(generation)) as pieces:
            yield from pieces
