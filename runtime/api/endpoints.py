"""Every route that takes a body. The server and prompt files both answer from this table."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from precast.runtime.api.body import Json, read_body
from precast.runtime.api.chat_completions import ChatBody, prepare_chat
from precast.runtime.api.completions import CompletionBody, prepare_completion
from precast.runtime.api.errors import anthropic_error, openai_error
from precast.runtime.api.job import Context, Job
from precast.runtime.api.messages.body import CountTokensBody, MessagesBody
from precast.runtime.api.messages.job import count_tokens, prepare_message
from precast.runtime.api.pooling import (
    ClassifyBody,
    EmbeddingsBody,
    RerankBody,
    prepare_classify,
    prepare_embeddings,
    prepare_rerank,
)
from precast.runtime.api.responses.body import ResponsesBody
from precast.runtime.api.responses.job import prepare_response
from precast.runtime.api.tokenize import DetokenizeBody, TokenizeBody, detokenize, tokenize
from precast.runtime.plan.tasks import Task


@dataclass(frozen=True)
class Endpoint:
    """`handler` returns a job to run, or the whole answer if nothing has to be generated."""

    body: type[Struct]
    handler: Callable[[Context, Any], Job | Json]
    describe_error: Callable[[Exception], Json] = openai_error
    task: Task | None = "generate"  # what the model must be for, unless any will do

    def prepare(self, context: Context, fields: Json) -> Job | Json:
        """Check a body and do all the work that comes before generating."""
        if self.task:
            context.core.plan.require_task(self.task)
        return self.handler(context, read_body(fields, self.body))


ENDPOINTS = {
    "/v1/chat/completions": Endpoint(ChatBody, prepare_chat),
    "/v1/completions": Endpoint(CompletionBody, prepare_completion),
    "/v1/responses": Endpoint(ResponsesBody, prepare_response),
    "/v1/messages": Endpoint(MessagesBody, prepare_message, anthropic_error),
    "/v1/messages/count_tokens": Endpoint(CountTokensBody, count_tokens, anthropic_error),
    "/v1/embeddings": Endpoint(EmbeddingsBody, prepare_embeddings, task="embed"),
    "/v1/rerank": Endpoint(RerankBody, prepare_rerank, task="rerank"),
    "/classify": Endpoint(ClassifyBody, prepare_classify, task="classify"),
    "/tokenize": Endpoint(TokenizeBody, tokenize, task=None),
    "/detokenize": Endpoint(DetokenizeBody, detokenize, task=None),
}


def describe_error(path: str, error: Exception, *, to_anthropic_client: bool = False) -> Json:
    """Return an error's body in the shape of the API that a path belongs to, or else in the client's own."""
    if path in ENDPOINTS:
        return ENDPOINTS[path].describe_error(error)
    return anthropic_error(error) if to_anthropic_client else openai_error(error)


def nearest_route(path: str, routes: list[str]) -> str:
    """Return the route that a client most likely meant by a path that does not exist."""
    ending = max((x for x in routes if path.rstrip("/").endswith(x.removeprefix("/v1"))), key=len, default=None)
    return ending or difflib.get_close_matches(path[:100], routes, n=1, cutoff=0)[0]
