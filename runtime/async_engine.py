"""The Python API for asyncio. Requests are prepared on a thread and run on the engine's, so the loop never waits."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Self, Unpack

import numpy as np
from numpy.typing import NDArray

from precast.runtime.core.generation import Event, Generation, is_last
from precast.runtime.engine import BaseEngine, ChatOptions, Params
from precast.runtime.engine_client import Prompt
from precast.runtime.params import SamplingParams
from precast.runtime.pooler import Pair, Pooler, Text, TextBatch
from precast.runtime.reply import Reply
from precast.runtime.results import Classification, Completion, Piece, RankedDocument
from precast.runtime.text.tokenizer import Message


class AsyncEngine(BaseEngine):
    """`Engine` with coroutines. Cancelling a task cancels its request."""

    async def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Continue each prompt, text or token ids, with no chat template. `params` is for all, or one for each."""
        return await self._complete(await asyncio.to_thread(self._prepare_each, prompts, params))

    async def chat(
        self, messages: Sequence[Message], params: SamplingParams | None = None, **chat: Unpack[ChatOptions]
    ) -> Completion:
        """Return the assistant's reply to a conversation."""
        return (await self._complete([await asyncio.to_thread(self._prepare_chat, messages, params, chat)]))[0]

    async def stream(
        self, prompt: Prompt | Sequence[Message], params: SamplingParams | None = None, **chat: Unpack[ChatOptions]
    ) -> AsyncGenerator[Piece, None]:
        """Yield the reply to text, token ids or a conversation, as it is made. Closing the generator cancels it."""
        reply = await asyncio.to_thread(self._prepare_any, prompt, params, chat)
        async with contextlib.aclosing(self._run([reply.generation])) as pieces:
            async for _, piece in pieces:
                yield reply.read(piece)

    async def embed(
        self,
        texts: str | Iterable[Text],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """Return an embedding for each text: [texts, dimensions]. `Engine.embed` describes the keywords."""
        batch = await asyncio.to_thread(Pooler(self._core, bool(truncate)).embed, texts, prompt_name, dimensions)
        return (await self._pool(batch)).embeddings(dimensions)

    async def rerank(
        self, query: str, documents: Iterable[str], *, top_n: int | None = None, truncate: bool = False
    ) -> list[RankedDocument]:
        """Return the documents' indices and scores, best first: all of them, or the first `top_n`."""
        batch = await asyncio.to_thread(Pooler(self._core, bool(truncate)).rerank, query, documents, top_n)
        return (await self._pool(batch)).ranking(top_n)

    async def classify(self, texts: str | Iterable[Text | Pair], *, truncate: bool = False) -> list[Classification]:
        """Return the best label and all the scores for each text, or each pair of texts."""
        batch = await asyncio.to_thread(Pooler(self._core, bool(truncate)).classify, texts)
        return (await self._pool(batch)).classifications()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def _pool(self, batch: TextBatch) -> TextBatch:
        async with contextlib.aclosing(self._run(list(batch.generations))) as pieces:
            async for _ in pieces:
                pass
        return batch

    async def _complete(self, replies: list[Reply]) -> list[Completion]:
        collected: dict[Generation, list[Piece]] = {reply.generation: [] for reply in replies}
        async with contextlib.aclosing(self._run(list(collected))) as pieces:
            async for generation, piece in pieces:
                collected[generation].append(piece)
        return [reply.complete(collected[reply.generation]) for reply in replies]

    async def _run(self, generations: list[Generation]) -> AsyncGenerator[tuple[Generation, Piece], None]:
        event_loop = asyncio.get_running_loop()
        events: asyncio.Queue[tuple[Generation, Event]] = asyncio.Queue()

        def listen(generation: Generation, event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # that loop has closed, which must not fail the engine
                event_loop.call_soon_threadsafe(events.put_nowait, (generation, event))

        unfinished = len(generations)
        try:
            self._core.loop.submit(generations, listen)
            while unfinished:
                generation, event = await events.get()
                if not isinstance(event, Piece):
                    raise event
                unfinished -= is_last(event)
                yield generation, event
        finally:
            self._opened.loop.cancel(generations)
