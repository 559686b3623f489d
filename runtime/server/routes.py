"""The routes. Work that grows with a request, such as tokenizing it, runs on a thread and not on the event loop."""

import time
from collections.abc import AsyncIterator, Callable
from functools import partial

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.results import Piece, concatenate
from precast.runtime.server.access import Access
from precast.runtime.server.chat import prepare_chat
from precast.runtime.server.completions import prepare_completion
from precast.runtime.server.dispatch import Dispatcher, Ticket
from precast.runtime.server.errors import HttpError, describe_error
from precast.runtime.server.gate import Exchange, guard
from precast.runtime.server.job import Job, Json
from precast.runtime.server.protocol import DetokenizeBody, StreamOptions, TokenizeBody, parse_body
from precast.runtime.server.tools import read_messages


def create_app(core: EngineCore, dispatcher: Dispatcher, access: Access) -> ASGIApp:
    """The ASGI application."""
    routes = _Routes(core, dispatcher)
    router = Router(
        [
            Route("/v1/chat/completions", partial(routes.generate, prepare_chat), methods=["POST"]),
            Route("/v1/completions", partial(routes.generate, prepare_completion), methods=["POST"]),
            Route("/v1/models", routes.models),
            Route("/v1/models/{name:path}", routes.model),
            Route("/health", routes.health),
            Route("/metrics", routes.metrics),
            Route("/tokenize", partial(routes.answer, _tokenize), methods=["POST"]),
            Route("/detokenize", partial(routes.answer, _detokenize), methods=["POST"]),
        ]
    )

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await router({**scope, "app": router}, receive, send)  # with an `app`, a miss raises
        except HTTPException as error:
            raise HttpError(error.status_code, f"{error.detail}. The base URL should end in /v1.") from None

    return guard(route, access)


def _json(value: Json) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


class _Routes:
    def __init__(self, core: EngineCore, dispatcher: Dispatcher) -> None:
        self._core, self._dispatcher, self._name = core, dispatcher, core.plan.name
        self._card = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "precast"}
        self._card["max_model_len"] = core.max_context

    async def generate(self, prepare: Callable[[EngineCore, bytes, str | None], Job], request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        ticket = self._admit(exchange)
        job = await self._dispatcher.compute(ticket, partial(prepare, self._core, exchange.body, exchange.api_key))
        generations = [choice.generation for choice in job.choices]
        self._dispatcher.submit(ticket, generations, stream=bool(job.stream), reserved=job.echoed_logprobs)
        exchange.cleanup.callback(_log_usage, job, ticket, exchange)
        head = {"id": f"{job.id_prefix}-{exchange.id}", "created": int(time.time()), "model": self._name}
        head["service_tier"] = job.tier
        if job.stream:
            events = self._stream(job, job.stream, ticket, {**head, "object": job.chunk_object}, exchange)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        pieces: list[list[Piece]] = [[] for _ in job.choices]
        async for number, piece in self._dispatcher.pieces(ticket):
            pieces[number].append(piece)

        def whole() -> Response:
            choices = [{"index": i, **job.choices[i].whole(concatenate(own))} for i, own in enumerate(pieces)]
            usage = job.usage(ticket.completion_tokens)
            return _json({**head, "object": job.whole_object, "choices": choices, "usage": usage})

        return await self._dispatcher.compute(ticket, whole)

    async def answer(self, work: Callable[[EngineCore, bytes], Response], request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        return await self._dispatcher.compute(self._admit(exchange), partial(work, self._core, exchange.body))

    async def models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        return _json(self._card)

    async def health(self, request: Request) -> Response:
        self._dispatcher.check_health()
        return _json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(self._dispatcher.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    def _admit(self, exchange: Exchange) -> Ticket:
        ticket = self._dispatcher.admit(len(exchange.body), exchange.arrived)
        exchange.cleanup.callback(self._dispatcher.release, ticket)
        return ticket

    async def _stream(
        self, job: Job, options: StreamOptions, ticket: Ticket, head: Json, exchange: Exchange
    ) -> AsyncIterator[bytes]:
        try:
            async for number, piece in self._dispatcher.pieces(ticket):
                usage = {"usage": job.usage(ticket.completion_tokens)} if options.continuous_usage_stats else {}
                for chunk in job.choices[number].chunks(piece):
                    yield _event({**head, "choices": [{"index": number, **chunk}], **usage})
            if options.include_usage:
                yield _event({**head, "choices": [], "usage": job.usage(ticket.completion_tokens)})
        except PrecastError as error:
            exchange.facts["error"] = type(error).__name__
            yield _event(describe_error(error)[1])
        yield b"data: [DONE]\n\n"


def _log_usage(job: Job, ticket: Ticket, exchange: Exchange) -> None:
    usage = job.usage(ticket.completion_tokens)
    counts = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    exchange.facts |= {**counts, **usage["prompt_tokens_details"], "tier": job.tier}


def _tokenize(core: EngineCore, content: bytes) -> Response:
    body, tokenizer = parse_body(content, TokenizeBody), core.tokenizer
    if body.prompt is not None and body.messages is None:
        tokens = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    elif body.messages is not None and body.prompt is None:
        tokens = tokenizer.encode_chat(read_messages(body.messages), add_generation_prompt=body.add_generation_prompt)
    else:
        raise OptionError("Give either prompt or messages.", field="prompt")
    return _json({"tokens": tokens, "count": len(tokens), "max_model_len": core.max_context})


def _detokenize(core: EngineCore, content: bytes) -> Response:
    tokens = core.check_tokens(parse_body(content, DetokenizeBody).tokens, "tokens")
    return _json({"prompt": core.tokenizer.decode(tokens)})
