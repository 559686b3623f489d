"""`/v1/embeddings` in OpenAI's shape, `/v1/rerank` in Cohere's and Jina's, and `/classify` in vLLM's."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from precast.runtime.api import limits
from precast.runtime.api.body import Json, Strict
from precast.runtime.api.job import Context, Job, StreamEvent
from precast.runtime.core.generation import Generation
from precast.runtime.core.pages import owner_key
from precast.runtime.errors import OptionError
from precast.runtime.pooler import Pooler, TextBatch
from precast.runtime.results import Piece

Input = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]


class TextsBody(Strict, kw_only=True):
    """The fields that say how texts are cut and scheduled."""

    truncate: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # vLLM's, where -1 is the model's own limit
    service_tier: Literal["auto", "priority", "default", "flex"] = "default"
    cache_salt: Any = None
    user: Any = None

    def pooler(self, context: Context, count: int, field: str) -> Pooler:
        """Return what prepares this request's `count` texts."""
        if count > limits.MAX_TEXTS:
            raise OptionError(f"{field} may hold at most {limits.MAX_TEXTS:,} texts. Split the request.", field=field)
        tokens = self.truncate_prompt_tokens
        truncate = self.truncate if tokens is None else True if tokens == -1 else tokens
        tier = "default" if self.service_tier == "auto" else self.service_tier
        return Pooler(context.core, truncate, tier, owner_key(context.api_key, self.cache_salt, self.user))


class EmbeddingsBody(TextsBody, kw_only=True):
    """Texts or token ids, to be embedded."""

    input: Input
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None


class Document(Strict):
    text: str


class RerankBody(TextsBody, kw_only=True):
    """A query, and documents to be ordered by how well they answer it."""

    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1)]
    top_n: int | None = None
    return_documents: bool = True


class ClassifyBody(TextsBody, kw_only=True):
    """Texts or token ids, to be labelled."""

    input: Input


@dataclass(frozen=True)
class TextsJob:
    """A `Job` that is never streamed, and whose answer is written from its batch's rows."""

    generations: Sequence[Generation]
    answer: Callable[[], Json]
    stream = False
    echoed_logprobs = 0

    def whole(self, pieces: Sequence[Sequence[Piece]]) -> Json:
        return self.answer()

    def on_piece(self, number: int, piece: Piece) -> list[StreamEvent]:
        return []

    def on_end(self, error: Exception | None) -> list[StreamEvent]:
        return []


def prepare_embeddings(context: Context, body: EmbeddingsBody) -> Job:
    """Check and tokenize the texts to embed."""
    texts = _texts(body.input)
    batch = body.pooler(context, len(texts), "input").embed(texts, body.prompt_name, body.dimensions, "input")

    def answer() -> Json:
        rows = batch.embeddings(body.dimensions).astype("<f4", copy=False)
        is_binary = body.encoding_format == "base64"
        vectors = [base64.b64encode(row.tobytes()).decode() if is_binary else row.tolist() for row in rows]
        data = [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)]
        return {"object": "list", "data": data}

    return _job(context, "embd", batch, "input", answer)


def prepare_rerank(context: Context, body: RerankBody) -> Job:
    """Check and tokenize the query with each document."""
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    batch = body.pooler(context, len(texts), "documents").rerank(body.query, texts, body.top_n or None)

    def answer() -> Json:
        results = [
            {"index": ranked.index, "relevance_score": ranked.score}
            | ({"document": {"text": texts[ranked.index]}} if body.return_documents else {})
            for ranked in batch.ranking(body.top_n or None)
        ]
        return {"results": results}

    return _job(context, "rerank", batch, "documents", answer)


def prepare_classify(context: Context, body: ClassifyBody) -> Job:
    """Check and tokenize the texts to label."""
    texts = _texts(body.input)
    batch = body.pooler(context, len(texts), "input").classify(texts, "input")

    def answer() -> Json:
        data = [
            {"index": i, "label": found.label, "probs": found.scores, "num_classes": len(found.scores)}
            for i, found in enumerate(batch.classifications())
        ]
        return {"object": "list", "data": data}

    return _job(context, "classify", batch, "input", answer)


def _texts(given: Input) -> list[Any]:
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


def _job(context: Context, prefix: str, batch: TextBatch, field: str, answer: Callable[[], Json]) -> Job:
    if (tokens := batch.num_tokens) > limits.MAX_PROMPT_TOKENS:
        raise OptionError(
            f"The texts may have at most {limits.MAX_PROMPT_TOKENS:,} tokens in all. Split the request.", field=field
        )
    head = {"id": f"{prefix}-{context.id}", "created": context.created, "model": context.model}
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return TextsJob(batch.generations, lambda: {**head, **answer(), "usage": usage})
