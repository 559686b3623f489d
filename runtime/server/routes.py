"""The routes."""

from datetime import UTC, datetime
from functools import cache, partial

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from precast.runtime.api.body import Json
from precast.runtime.api.endpoints import ENDPOINTS, Endpoint, nearest_route
from precast.runtime.api.errors import HttpError
from precast.runtime.errors import OptionError
from precast.runtime.server.access import Access
from precast.runtime.server.gate import guard, is_anthropic_client
from precast.runtime.server.openapi import describe_routes
from precast.runtime.server.page.routes import page_routes
from precast.runtime.server.service import Card, Service


def create_app(service: Service, access: Access) -> ASGIApp:
    """Return the ASGI application."""
    handlers = _Handlers(service)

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
    router = Router([*routes, *page_routes(service)])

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


class _Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._store = service.store
        self._started = datetime.now(UTC).replace(microsecond=0)

    async def post(self, endpoint: Endpoint, request: Request) -> Response:
        answer = await self._service.answer(endpoint, request.scope["exchange"])
        if isinstance(answer, bytes):
            return Response(answer, media_type="application/json")
        return StreamingResponse(answer, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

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
        cards = [self._describe(card, request) for card in self._service.cards()]
        if is_anthropic_client(request.scope):
            return _json({"data": cards, "has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]})
        return _json({"object": "list", "data": cards})

    async def model(self, request: Request) -> Response:
        """Describe the model that answers to a name."""
        return _json(self._describe(self._service.card(request.path_params["name"]), request))

    async def health(self, request: Request) -> Response:
        """Answer 200 while every loaded model is running its steps, and otherwise 503."""
        self._service.check_health()
        return _json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        """Return the metrics, for Prometheus."""
        return Response(self._service.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    def _describe(self, card: Card, request: Request) -> Json:
        if is_anthropic_client(request.scope):
            about = {"display_name": card.name, "created_at": self._started, "lifecycle": "active"}
            return {"id": card.name, "type": "model", **about, "max_input_tokens": card.max_context - 1}
        about = {"created": int(self._started.timestamp()), "owned_by": "precast", "task": card.task}
        about |= {"parent": card.parent} if card.parent else {}
        return {"id": card.name, "object": "model", **about, "max_model_len": card.max_context}
