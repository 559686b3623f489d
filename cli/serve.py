"""Serve a plan behind OpenAI's and Anthropic's APIs."""

import functools
import os
from typing import TYPE_CHECKING, Annotated

from typer import Option

from precast.cli import arguments
from precast.cli.parsing import option_group

if TYPE_CHECKING:
    from precast.runtime.engine_core import EngineOptions
    from precast.runtime.server.access import Access

_access = functools.partial(Option, rich_help_panel="Access")


def access_options(
    api_key: Annotated[
        list[str] | None, _access(metavar="KEY", help="Require this key; may be repeated. Or set PRECAST_API_KEY.")
    ] = None,
    allow_anonymous: Annotated[bool, _access("--allow-anonymous", help="Serve other machines with no key.")] = False,
    allowed_origin: Annotated[
        list[str] | None, _access(metavar="ORIGIN", help="Let this site's pages in; may be repeated.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, _access(metavar="NAME", help="Answer to this name; may be repeated.")
    ] = None,
) -> "Access":
    """Gather the flags that say who may use the server."""
    from precast.runtime.server.access import Access

    key = os.environ.get("PRECAST_API_KEY")  # Typer would split it at spaces, and take an empty one for none
    return Access(
        api_keys=tuple(api_key or ([] if key is None else [key])),
        allow_anonymous=allow_anonymous,
        allowed_origins=tuple(allowed_origin or ()),
        allowed_hosts=tuple(allowed_host or ()),
    )


@option_group("engine", arguments.engine_options)
@option_group("access", access_options)
def command(
    plan: arguments.Plan,
    host: Annotated[str, Option(metavar="ADDRESS", help="The default serves this machine only.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any free port.")] = 8000,
    max_queue: Annotated[int, Option(metavar="N", help="The most unfinished sequences.")] = 1024,
    drain_seconds: Annotated[int, Option(metavar="N", help="How long replies may go on after SIGTERM.")] = 30,
    *,
    access: "Access",
    engine: "EngineOptions",
) -> None:
    from precast.runtime.server.serve import serve

    serve(plan, engine, access, host=host, port=port, max_queue=max_queue, drain_seconds=drain_seconds)
