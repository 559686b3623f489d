"""The routes. Work that grows with a request, such as tokenizing it, runs on a thread and not on the event loop."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import cache, partial

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from precast.runtime.api.body import Json, decode_object
from precast.runtime.api.endpoints import ENDPOINTS, Endpoint, nearest_route
from precast.runtime.api.errors import HttpError
from precast.runtime.api.job import Context, Job, StreamEvent
from precast.runtime.api.store import ResponseStore
from precast.runtime.engine_core import EngineCore
from precast.runtime.errors import OptionError, PrecastError
from precast.runtime.results import Piece
from precast.runtime.server.access import Access
from precast.runtime.server.dispatch import Dispatcher, Ticket
from precast.runtime.server.gate import Exchange, guard, is_anthropic_client, log
from precast.runtime.server.openapi import describe_routes


def create_app(core: EngineCore, dispatcher: Dispatcher, access: Access) -> ASGIApp:
    """Return the ASGI application."""
    handlers = _Handlers(core, dispatcher)

    async def openapi(request: Request) -> Response:
        """Describe the routes."""
        return Response(description(), media_type="application/json")

    @cache
    def description() -> bytes:
        return msgspec.json.encode(describe_routes(routes, needs_key=bool(access.api_keys)))

    routes: list[Route] = [
        *(Route(path, partial(handlers.post, endpoint), methods=["POST"]) for path, endpoint in ENDPOINTS.items()),
        Route("/v1/responses/{id}", handlers.get_response),
        Route("/v1/responses/{id}", handlers.delete_response, methods=["DELETE"]),
        Route("/v1/models", handlers.models),
        Route("/v1/models/{name:path}", handlers.model),
        Route("/health", handlers.health),
        Route("/metrics", handlers.metrics),
        Route("/openapi.json", openapi),
    ]
    router = Router(routes)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await router({**scope, "app": router}, receive, send)  # with an `app`, a miss raises
        except HTTPException as error:
            raise _missing(error, scope, routes) from None

    return guard(route, access)


def _missing(error: HTTPException, scope: Scope, routes: list[Route]) -> HttpError:
    asked = f"{scope['method']} {scope['path'][:100]}"
    fixed = [route.path for route in routes if not route.param_convertors]
    if error.status_code == 405 and scope["path"] in fixed:  # POST /v1/responses/compact is not about a response
        return HttpError(405, f"There is no route {asked}. It takes {(error.headers or {}).get('Allow')}.")
    nearest = nearest_route(scope["path"], fixed)
    return HttpError(404, f"There is no route {asked}. The nearest is {nearest}.", "unknown_route")


def _not_stored(response_id: str) -> HttpError:
    cause = "it was not stored, was deleted, or has made room for newer ones"
    return HttpError(404, f"Response {response_id[:80]} was not found: {cause}.", "response_not_found")


def _json(value: Json) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _encode(events: list[StreamEvent]) -> bytes:
    return b"".join(
        (f"event: {name}\n".encode() if name else b"")
        + b"data: %b\n\n" % (data.encode() if isinstance(data, str) else msgspec.json.encode(data))
        for data, name in events
    )


class _Handlers:
    def __init__(self, core: EngineCore, dispatcher: Dispatcher) -> None:
        self._core = core
        self._dispatcher = dispatcher
        self._store = ResponseStore()
        self._started = datetime.now(UTC).replace(microsecond=0)

    async def post(self, endpoint: Endpoint, request: Request) -> Response:
        exchange: Exchange = request.scope["exchange"]
        dispatcher = self._dispatcher
        ticket = dispatcher.admit(len(exchange.body), exchange.arrived)
        exchange.cleanup.callback(dispatcher.release, ticket)
        context = Context(self._core, exchange.api_key, exchange.id, store=self._store)
        job = await dispatcher.compute(ticket, lambda: endpoint.prepare(context, decode_object(exchange.body)))
        if isinstance(job, dict):
            return await dispatcher.compute(ticket, partial(_json, job))
        dispatcher.submit(ticket, job.generations, stream=job.stream, reserved=job.echoed_logprobs)
        exchange.cleanup.callback(_log_usage, ticket, exchange)
        if job.stream:
            events = self._stream(job, ticket, exchange)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        pieces: list[list[Piece]] = [[] for _ in job.generations]
        async for number, piece in dispatcher.pieces(ticket):
            pieces[number].append(piece)
        return await dispatcher.compute(ticket, lambda: _json(job.whole(pieces)))

    async def get_response(self, request: Request) -> Response:
        """Return a stored response."""
        if request.query_params.get("stream", "false") != "false":
            raise OptionError("A stored response cannot be streamed again. Leave out stream.", field="stream")
        if not (stored := self._store.get(request.scope["exchange"].api_key, request.path_params["id"])):
            raise _not_stored(request.path_params["id"])
        return Response(stored.response, media_type="application/json")

    async def delete_response(self, request: Request) -> Response:
        """Delete a stored response."""
        if not self._store.delete(request.scope["exchange"].api_key, request.path_params["id"]):
            raise _not_stored(request.path_params["id"])
        return _json({"id": request.path_params["id"], "object": "response", "deleted": True})

    async def models(self, request: Request) -> Response:
        """List the models."""
        card = self._card(request)
        if is_anthropic_client(request.scope):
            return _json({"data": [card], "has_more": False, "first_id": card["id"], "last_id": card["id"]})
        return _json({"object": "list", "data": [card]})

    async def model(self, request: Request) -> Response:
        """Describe the model that answers to a name."""
        return _json(self._card(request))

    async def health(self, request: Request) -> Response:
        """Answer 200 while the engine is running its steps, and otherwise 503."""
        self._dispatcher.check_health()
        return _json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        """Return the metrics, for Prometheus."""
        return Response(self._dispatcher.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    def _card(self, request: Request) -> Json:
        name, context = self._core.plan.name, self._core.max_context
        if is_anthropic_client(request.scope):
            about = {"display_name": name, "created_at": self._started, "lifecycle": "active"}
            return {"id": name, "type": "model", **about, "max_input_tokens": context - 1}
        created = int(self._started.timestamp())
        return {"id": name, "object": "model", "created": created, "owned_by": "precast", "max_model_len": context}

    async def _stream(self, job: Job, ticket: Ticket, exchange: Exchange) -> AsyncIterator[bytes]:
        failure = None
        try:
            async for number, piece in self._dispatcher.pieces(ticket):
                if events := job.on_piece(number, piece):
                    yield _encode(events)
        except Exception as error:  # the status is sent, so only an event can say that the reply is incomplete
            if not isinstance(error, PrecastError):
                log.exception("request %s failed", exchange.id)
            exchange.facts["error"] = type(error).__name__
            failure = error
        yield _encode(job.on_end(failure))


def _log_usage(ticket: Ticket, exchange: Exchange) -> None:
    exchange.facts |= {
        "prompt_tokens": ticket.prompt_tokens,
        "completion_tokens": ticket.completion_tokens,
        "cached_tokens": sum(generation.num_cached_tokens for generation in ticket.generations),
        "tier": ticket.generations[0].request.tier,
    }
