"""The Python API for running a plan."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from precast.runtime.engine_client import EngineOptions, Prompt
from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.params import SamplingParams
from precast.runtime.plan.tasks import Task
from precast.runtime.pooler import Pair, Pooler, Text, TextBatch
from precast.runtime.reply import Reply
from precast.runtime.results import Classification, Completion, Piece, RankedDocument
from precast.runtime.text.tokenizer import Message, is_conversation

Params = SamplingParams | Sequence[SamplingParams] | None


class ChatOptions(TypedDict, total=False):
    """The keywords that go with a conversation. Each means what it does in `/v1/chat/completions`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    thinking_budget: int | None
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None


class BaseEngine:
    """A loaded plan. Any number of callers may use it at once, and their requests share its steps.

    Args:
        plan: The folder that `precast compile` wrote.
        target: Which of the plan's targets to run. By default, the fastest that this machine can.
        gpu_layers: How many of the first layers run on the GPU, with the rest on the CPU. By default, all that fit.
        threads: By default, the physical cores that this process may use.
        max_context: The most tokens in a prompt and its reply. By default, the plan's limit.
        kv_cache_tokens: Room for all running requests together. It takes memory only as it fills.
        prefix_cache: Whether to reuse the work on earlier prompts that begin the same way.
        speculate: "ngram" drafts the next tokens from earlier text, which speeds up replies that repeat it.
        draft: The plan of a smaller model with the same vocabulary, to draft tokens. Drafting never changes a reply.
        chat_template: A Jinja file to use in place of the model's own chat template.
        lora: The folders of peft adapters, by name. A request chooses one with `SamplingParams(lora=NAME)`.
    """

    def __init__(
        self,
        plan: str | os.PathLike[str],
        *,
        target: str | None = None,
        gpu_layers: int | None = None,
        threads: int | None = None,
        max_context: int | None = None,
        kv_cache_tokens: int | None = None,
        prefix_cache: bool = True,
        speculate: str | None = None,
        draft: str | os.PathLike[str] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        lora: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        options = EngineOptions(
            target=target,
            gpu_layers=gpu_layers,
            threads=threads,
            max_context=max_context,
            kv_cache_tokens=kv_cache_tokens,
            prefix_cache=prefix_cache,
            speculate=speculate,
            draft=draft,
            chat_template=chat_template,
            lora=lora,
        )
        self._opened = EngineCore(plan, options)
        self._close = weakref.finalize(self, self._opened.close)

    @property
    def task(self) -> Task:
        """What the plan is for: "generate", "embed", "rerank" or "classify"."""
        return self._opened.plan.manifest.task

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's labels, in the order of its scores."""
        pooling = self._opened.plan.manifest.pooling
        return pooling.labels if pooling else ()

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

    def _prepare_each(self, prompts: str | Sequence[Prompt], params: Params) -> list[Reply]:
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise OptionError(f"There are {len(prompts)} prompts and {len(each)} params; give one for each, or one.")
        return [Reply(self._core.prepare(prompt, own)) for prompt, own in zip(prompts, each, strict=True)]

    def _prepare_chat(self, messages: Sequence[Message], params: SamplingParams | None, chat: ChatOptions) -> Reply:
        from precast.runtime.chat.messages import read_conversation

        given: dict[str, Any] = {name: value for name, value in chat.items() if value is not None}
        return next(self._core.prepare_chat(read_conversation(messages, **given), params or SamplingParams()))

    def _prepare_any(self, prompt: Any, params: SamplingParams | None, chat: ChatOptions) -> Reply:
        if is_conversation(prompt):
            return self._prepare_chat(prompt, params, chat)
        if name := next((name for name, value in chat.items() if value is not None), None):
            raise OptionError(f"{name} needs a conversation. Give a list of messages as the prompt.", field=name)
        return Reply(self._core.prepare(prompt, params or SamplingParams()))


class Engine(BaseEngine):
    """A loaded plan, which any number of threads may call at once. `BaseEngine` lists its options."""

    def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continue each prompt, text or token ids, with no chat template. `params` is for all, or one for each."""
        return self._complete(self._prepare_each(prompts, params))

    def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **chat: Unpack[ChatOptions]
    ) -> Completion:
        """Return the assistant's reply to a conversation."""
        return self._complete([self._prepare_chat(messages, params, chat)])[0]

    def stream(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None = None, **chat: Unpack[ChatOptions]
    ) -> Generator[Piece, None, None]:
        """Yield the reply to text, token ids or a conversation, as it is made. Closing the generator cancels it."""
        return self._pieces(self._prepare_any(prompt, params, chat))

    def logits(self, prompt: Prompt, *, lora: str | None = None) -> NDArray[np.float32]:
        """Return the raw logits after each token of a prompt, under any adapter: [tokens, vocab_size]."""
        generation = self._core.prepare(prompt, SamplingParams(max_tokens=0, lora=lora))
        rows = np.empty((generation.num_prompt_tokens, self._core.vocab_size), np.float32)
        generation.watch_logits(rows.__setitem__)
        self._complete([Reply(generation)])
        return rows

    def embed(
        self,
        texts: str | Iterable[Text],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """Return an embedding for each text: [texts, dimensions].

        Args:
            texts: Each is text, or all of its token ids.
            prompt_name: Which of the model's own prompts, such as "query", goes before each text.
            dimensions: Keep only this many numbers, for a model that was trained to allow it.
            truncate: Whether to cut a text that is too long for the model, which is otherwise an error.
        """
        batch = Pooler(self._core, bool(truncate)).embed(texts, prompt_name, dimensions)
        return self._pool(batch).embeddings(dimensions)

    def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[RankedDocument]:
        """Return the documents' indices and scores, best first: all of them, or the first `top_n`."""
        return self._pool(Pooler(self._core, bool(truncate)).rerank(query, documents, top_n)).ranking(top_n)

    def classify(self, texts: str | Iterable[Text | Pair], *, truncate: bool = False) -> list[Classification]:
        """Return the best label and all the scores for each text, or each pair of texts."""
        return self._pool(Pooler(self._core, bool(truncate)).classify(texts)).classifications()

    def _pool(self, batch: TextBatch) -> TextBatch:
        self._core.run_all(batch.generations)
        return batch

    def _complete(self, replies: list[Reply]) -> list[Completion]:
        completions = []
        with closing(self._core.complete([reply.generation for reply in replies])) as outcomes:
            for reply, outcome in zip(replies, outcomes, strict=True):
                if isinstance(outcome, PrecastError):
                    raise outcome
                completions.append(reply.complete([outcome]))
        return completions

    def _pieces(self, reply: Reply) -> Generator[Piece, None, None]:
        with closing(self._core.stream(reply.generation)) as pieces:
            yield from map(reply.read, pieces)
