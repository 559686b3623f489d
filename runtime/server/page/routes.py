"""The chat page's routes. They are its own, and no part of the API."""

from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from precast.runtime.api.body import Strict, decode_object, read_body
from precast.runtime.server import limits
from precast.runtime.server.gate import PAGE_PREFIX, Exchange
from precast.runtime.server.service import Service

FOLDER = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # a link's host name could carry a part of the conversation
}


class MarkdownBody(Strict):
    """A reply, or the end of one."""

    text: Annotated[str, msgspec.Meta(max_length=limits.MAX_MARKDOWN_CHARACTERS)]


def page_routes(service: Service) -> list[Route]:
    """Return a route for each of the page's files, and the one that renders Markdown."""
    files = [path for path in FOLDER.iterdir() if path.suffix in MEDIA_TYPES]
    return [
        *(Route("/" if x.name == "index.html" else PAGE_PREFIX + x.name, partial(_file, x)) for x in files),
        Route(f"{PAGE_PREFIX}markdown", partial(_markdown, service), methods=["POST"]),
    ]


async def _file(path: Path, request: Request) -> Response:
    request.scope["exchange"].is_routine = path.suffix != ".html"
    return Response(path.read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[path.suffix])


async def _markdown(service: Service, request: Request) -> Response:
    exchange: Exchange = request.scope["exchange"]
    exchange.is_routine = True

    def answer() -> bytes:
        from precast.runtime.server.page.markdown import render

        return msgspec.json.encode(render(read_body(decode_object(exchange.body), MarkdownBody).text))

    return Response(await service.compute(exchange, answer), media_type="application/json")
