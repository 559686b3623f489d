"""Serve one model or several behind OpenAI's and Anthropic's APIs."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from precast.cli import arguments
from precast.cli.parsing import option_group

if TYPE_CHECKING:
    from precast.runtime.cluster.options import ClusterOptions
    from precast.runtime.engine_client import EngineOptions
    from precast.runtime.server.access import Access
    from precast.runtime.server.host import Host
    from precast.runtime.server.models import NamedPlan

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000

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


@dataclass(frozen=True)
class Settings:
    """All of the command's flags."""

    models: list[tuple[str, str | None]]  # each with its name
    quant: str | None
    memory_mib: float | None
    host: str
    port: int
    max_queue: int
    drain_seconds: int
    access: "Access"
    engine: "EngineOptions"
    cluster: "ClusterOptions | None"

    def find_plans(self) -> list["NamedPlan"]:
        """Return the plans, compiling the models that have none."""
        from precast.cli.plans import plan_for
        from precast.runtime.server.models import NamedPlan

        return [NamedPlan(plan_for(model, self.quant, apart=True), name) for model, name in self.models]


@option_group("cluster", arguments.cluster_options)
@option_group("engine", arguments.engine_options)
@option_group("access", access_options)
def read_settings(
    models: Annotated[list[str], Argument(metavar="PLAN|MODEL...", help="Plans, or models to compile first.")],
    quant: arguments.Quant = None,
    lora: arguments.Lora = None,
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="The name of the first model; repeat it for the next.")
    ] = None,
    memory_mib: Annotated[
        float | None, Option(metavar="N", help="Memory for all loaded models; by default what is free.")
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The default serves this machine only.")] = DEFAULT_HOST,
    port: Annotated[int, Option(metavar="N", help="0 takes any free port.")] = DEFAULT_PORT,
    max_queue: Annotated[int, Option(metavar="N", help="The most unfinished sequences.")] = 1024,
    drain_seconds: Annotated[int, Option(metavar="N", help="How long replies may go on after SIGTERM.")] = 30,
    *,
    access: "Access",
    engine: "EngineOptions",
    cluster: "ClusterOptions | None",
) -> Settings:
    """Gather the flags, which a Ray Serve config gives too."""
    from numbers import Real

    from precast.runtime.params import check_number

    if memory_mib is not None:
        check_number("memory_mib", memory_mib, Real, 0)
    named = list(zip(models, _names(models, served_model_name or []), strict=True))
    engine = replace(engine, lora=arguments.read_lora(lora))
    return Settings(named, quant, memory_mib, host, port, max_queue, drain_seconds, access, engine, cluster)


@option_group("settings", read_settings)
def command(settings: Settings) -> None:
    from precast.runtime.server.serve import serve

    serve(
        settings.find_plans,
        functools.partial(_open_host, settings),
        settings.engine,
        settings.access,
        host=settings.host,
        port=settings.port,
        max_queue=settings.max_queue,
        drain_seconds=settings.drain_seconds,
    )


@contextlib.contextmanager
def _open_host(settings: Settings, plans: Sequence["NamedPlan"], address: str) -> Iterator["Host"]:
    if settings.cluster:
        from precast.runtime.cluster.api import open_fleet
        from precast.runtime.cluster.client import ClusterHost

        paths = [plan.path for plan in plans]
        with open_fleet(paths, settings.cluster, settings.engine, address, settings.memory_mib) as fleet:
            yield ClusterHost(fleet)
    else:
        from precast.runtime.server.budget import Budget
        from precast.runtime.server.host import LocalHost

        with contextlib.closing(LocalHost(Budget(settings.memory_mib))) as host:
            yield host


def _names(models: list[str], chosen: list[str]) -> list[str | None]:
    """Return each model's name: the one chosen, or else as it was typed. An only plan keeps its model's own."""
    from precast.runtime.errors import OptionError
    from precast.runtime.plan.folder import is_plan

    if len(chosen) > len(models) or not all(map(str.strip, chosen)):
        raise OptionError("--served-model-name takes one name for each model, in their order, and no empty one.")
    if len(models) == 1 and not chosen and is_plan(Path(models[0])):
        return [None]
    return [*chosen, *(model.rstrip("/") or model for model in models[len(chosen) :])]
