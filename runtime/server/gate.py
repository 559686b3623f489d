"""What every request passes through: the checks on access and size, the watch for a client that leaves, the log."""

import asyncio
import logging
import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from precast.runtime.api.endpoints import describe_error
from precast.runtime.api.errors import HttpError, status_of
from precast.runtime.errors import PrecastError
from precast.runtime.server.access import Access
from precast.runtime.server.limits import MAX_BODY_BYTES

OPEN_PATHS = ("/health", "/metrics")
PAGE_PREFIX = "/page/"
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's name, and Anthropic's
CLIENT_LEFT = 499  # nginx's status for it

log = logging.getLogger("precast.server")


@dataclass
class Exchange:
    """One request and its response. Routes find it in the scope."""

    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrived: float = field(default_factory=time.monotonic)
    api_key: str | None = None
    body: bytes = b""
    status: int | None = None
    complete: bool = False
    is_routine: bool = False  # then it is logged only if it fails
    facts: dict[str, object] = field(default_factory=dict)  # for the log, so never a request's text
    cleanup: ExitStack = field(default_factory=ExitStack)  # runs however the exchange ends


def guard(app: ASGIApp, access: Access) -> ASGIApp:
    """Put an application behind the gate. CORS comes first, so that an allowed page can read refusals too."""
    if not access.allowed_origins:
        return _Gate(app, access)
    return CORSMiddleware(
        _Gate(app, access),
        allow_origins=access.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=[*ID_HEADERS, "retry-after"],
    )


def is_anthropic_client(scope: Scope) -> bool:
    """Return whether a request has the header that all of Anthropic's clients send."""
    return "anthropic-version" in Headers(scope=scope)


class _Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["exchange"] = Exchange()

        async def record(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message["headers"], *((x.encode(), exchange.id.encode()) for x in ID_HEADERS)]
            else:
                exchange.complete = not message.get("more_body")
            await send(message)

        try:
            with exchange.cleanup:
                self._access.check_browser(headers := Headers(scope=scope))
                if not _is_open(scope):
                    exchange.api_key = self._access.identify(headers)
                exchange.body = await _read_body(Request(scope, receive))
                await self._until_the_client_leaves(scope, receive, record, exchange)
        except ClientDisconnect:
            exchange.status = CLIENT_LEFT
        except Exception as error:
            if not isinstance(error, PrecastError):
                log.exception("request %s failed", exchange.id)
            if exchange.status is None:
                status = status_of(error)
                body = describe_error(scope["path"], error, to_anthropic_client=is_anthropic_client(scope))
                await JSONResponse(body, status, ERROR_HEADERS.get(status))(scope, receive, record)
        finally:
            facts = {"seconds": f"{time.monotonic() - exchange.arrived:.3f}", **exchange.facts, "id": exchange.id}
            listed = " ".join(f"{name}={value}" for name, value in facts.items())
            level = logging.DEBUG if exchange.is_routine and exchange.status == 200 else logging.INFO
            log.log(level, "%s %s %s %s", scope["method"], ascii(scope["path"][:100])[1:-1], exchange.status, listed)

    async def _until_the_client_leaves(self, scope: Scope, receive: Receive, send: Send, exchange: Exchange) -> None:
        """Run the route, and cancel it on the one message that can follow the body: that the connection is over."""
        route = asyncio.ensure_future(self._app(scope, asyncio.Queue[Message]().get, send))
        left = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, left], return_when=asyncio.FIRST_COMPLETED)
            if not (route.done() or exchange.complete):
                raise ClientDisconnect
            await route
        finally:
            route.cancel()
            left.cancel()


def _is_open(scope: Scope) -> bool:
    """Return whether a request needs no key. The chat page's files need none, since the page is what asks for it."""
    path = scope["path"]
    is_page = path == "/" or path.startswith(PAGE_PREFIX)
    return path in OPEN_PATHS or (is_page and scope["method"] in ("GET", "HEAD"))


async def _read_body(request: Request) -> bytes:
    body, declared = bytearray(), request.headers.get("content-length", "")
    if not declared.isdecimal() or int(declared) <= MAX_BODY_BYTES:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                break
        else:
            return bytes(body)
    raise HttpError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less in each request.", "body_too_large")
