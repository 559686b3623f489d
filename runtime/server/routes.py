"""The routes. Work that grows with a request, such as tokenizing it, runs on a thread and not on the event loop."""

import asyncio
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

from precast.runtime.core import Core
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.results import Piece, concatenate
from precast.runtime.server.chat import prepare_chat
from precast.runtime.server.completions import prepare_completion
from precast.runtime.server.dispatch import Dispatcher, Ticket
from precast.runtime.server.errors import HttpError, describe_error
from precast.runtime.server.gate import Exchange, Gate
from precast.runtime.server.job import Job, Json
from precast.runtime.server.protocol import DetokenizeBody, TokenizeBody, parse_body
from precast.runtime.server.tools import read_messages


def create_app(core: Core, *, api_key: str | None, max_queue: int) -> ASGIApp:
    """The ASGI application."""
    routes = _Routes(core, Dispatcher(core, max_queue))
    router = Router(
        [
            Route("/v1/chat/completions", partial(routes.generate, prepare_chat), methods=["POST"]),
            Route("/v1/completions", partial(routes.generate, prepare_completion), methods=["POST"]),
            Route("/v1/models", routes.models),
            Route("/v1/models/{name:path}", routes.model),
            Route("/health", routes.health),
            Route("/metrics", routes.metrics),
            Route("/tokenize", routes.tokenize, methods=["POST"]),
            Route("/detokenize", routes.detokenize, methods=["POST"]),
        ]
    )

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await router({**scope, "app": router}, receive, send)  # with an `app`, a miss raises
        except HTTPException as error:
            raise HttpError(error.status_code, f"{error.detail}. The base URL should end in /v1.") from None

    return Gate(route, api_key)


def _json(value: Json) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _event(value: Json) -> bytes:
    return b"data: " + msgspec.json.encode(value) + b"\n\n"


class _Routes:
    """Starlette runs the methods that are not `async` on a thread."""

    def __init__(self, core: Core, dispatcher: Dispatcher) -> None:
        self._core, self._dispatcher, self._name = core, dispatcher, core.plan.name
        self._card = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "precast"}
        self._card["max_model_len"] = core.max_context

    async def generate(self, prepare: Callable[[Core, bytes], Job], request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        self._dispatcher.check_room()
        job = await asyncio.to_thread(prepare, self._core, exchange.body)
        ticket = self._dispatcher.submit([choice.generation for choice in job.choices], exchange.arrived)
        exchange.cleanup.callback(self._finish, job, ticket, exchange)
        head = {"id": f"{job.id_prefix}-{exchange.id}", "created": int(time.time()), "model": self._name}
        head["service_tier"] = job.body.tier
        if job.body.stream:
            events = _stream(job, ticket, {**head, "object": job.chunk_object}, exchange)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        pieces: list[list[Piece]] = [[] for _ in job.choices]
        async for number, piece in ticket.pieces():
            pieces[number].append(piece)

        def whole() -> Response:
            choices = [{"index": i, **job.choices[i].whole(concatenate(own))} for i, own in enumerate(pieces)]
            usage = job.usage(ticket.completion_tokens)
            return _json({**head, "object": job.whole_object, "choices": choices, "usage": usage})

        return await asyncio.to_thread(whole)

    def _finish(self, job: Job, ticket: Ticket, exchange: Exchange) -> None:
        self._dispatcher.release(ticket)
        usage = job.usage(ticket.completion_tokens)
        counts = {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
        exchange.facts |= {**counts, **usage["prompt_tokens_details"], "tier": job.body.tier}

    async def models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        return _json(self._card)

    async def health(self, request: Request) -> Response:
        self._dispatcher.check_room(0)
        return _json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(self._dispatcher.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    def tokenize(self, request: Request) -> Response:
        body, tokenizer = parse_body(request.scope["exchange"].body, TokenizeBody), self._core.tokenizer
        if body.prompt is not None and body.messages is None:
            tokens = tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        elif body.messages is not None and body.prompt is None:
            tokens = tokenizer.encode_chat(
                read_messages(body.messages), add_generation_prompt=body.add_generation_prompt
            )
        else:
            raise OptionError("Give either prompt or messages.", field="prompt")
        return _json({"tokens": tokens, "count": len(tokens), "max_model_len": self._core.max_context})

    def detokenize(self, request: Request) -> Response:
        tokens = self._core.check_tokens(parse_body(request.scope["exchange"].body, DetokenizeBody).tokens, "tokens")
        return _json({"prompt": self._core.tokenizer.decode(tokens)})


async def _stream(job: Job, ticket: Ticket, head: Json, exchange: Exchange) -> AsyncIterator[bytes]:
    options = job.body.stream_options
    try:
        async for number, piece in ticket.pieces():
            usage = {"usage": job.usage(ticket.completion_tokens)} if options.continuous_usage_stats else {}
            for chunk in job.choices[number].chunks(piece):
                yield _event({**head, "choices": [{"index": number, **chunk}], **usage})
        if options.include_usage:
            yield _event({**head, "choices": [], "usage": job.usage(ticket.completion_tokens)})
    except PrecastError as error:
        exchange.facts["error"] = type(error).__name__
        yield _event(describe_error(error)[1])
    yield b"data: [DONE]\n\n"
