"""Serve one model or several behind OpenAI's and Anthropic's APIs."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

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
    models: Annotated[list[str], Argument(metavar="PLAN|MODEL...", help="Plans, or models to compile first.")],
    quant: arguments.Quant = None,
    lora: arguments.Lora = None,
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="The name of the first model; repeat it for the next.")
    ] = None,
    memory_mib: Annotated[
        float | None, Option(metavar="N", help="Memory for all loaded models; by default what is free.")
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The default serves this machine only.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any free port.")] = 8000,
    max_queue: Annotated[int, Option(metavar="N", help="The most unfinished sequences.")] = 1024,
    drain_seconds: Annotated[int, Option(metavar="N", help="How long replies may go on after SIGTERM.")] = 30,
    *,
    access: "Access",
    engine: "EngineOptions",
) -> None:
    from precast.cli.plans import plan_for
    from precast.runtime.server.models import NamedPlan
    from precast.runtime.server.serve import serve

    names = _names(models, served_model_name or [])
    serve(
        lambda: [NamedPlan(plan_for(x, quant, apart=True), name) for x, name in zip(models, names, strict=True)],
        replace(engine, lora=arguments.read_lora(lora)),
        access,
        host=host,
        port=port,
        max_queue=max_queue,
        drain_seconds=drain_seconds,
        memory_mib=memory_mib,
    )


def _names(models: list[str], chosen: list[str]) -> list[str | None]:
    """Return each model's name: the one chosen, or else as it was typed. An only plan keeps its model's own."""
    from precast.runtime.errors import OptionError
    from precast.runtime.plan.folder import is_plan

    if len(chosen) > len(models) or not all(map(str.strip, chosen)):
        raise OptionError("--served-model-name takes one name for each model, in their order, and no empty one.")
    if len(models) == 1 and not chosen and is_plan(Path(models[0])):
        return [None]
    return [*chosen, *(model.rstrip("/") or model for model in models[len(chosen) :])]
