"""What a Ray Serve config imports: `precast.cli.ray_app:build`, whose `flags` are those of `precast serve`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from precast.cli.parsing import Command
from precast.cli.serve import DEFAULT_HOST, DEFAULT_PORT, Settings, read_settings
from precast.runtime.cluster.connect import choose_shape
from precast.runtime.cluster.ingress import bind_front
from precast.runtime.cluster.options import ClusterOptions
from precast.runtime.errors import OptionError
from precast.runtime.plan.folder import Plan


def build(args: Mapping[str, Any]) -> Any:
    """Return the Serve application that a config's `args` describe."""
    flags = args.get("flags")
    if args.keys() != {"flags"} or not isinstance(flags, list):
        raise OptionError("args must hold only flags, a list of those of `precast serve`: [plan, --replicas, 2].")
    app = typer.Typer()
    app.command(cls=Command)(read_settings)
    settings: Settings = typer.main.get_command(app).main(list(map(str, flags)), "flags", standalone_mode=False)
    cluster = settings.cluster or ClusterOptions()
    if (settings.host, settings.port, cluster.address) != (DEFAULT_HOST, DEFAULT_PORT, None):
        raise OptionError("Serve chooses the addresses. Use http_options in place of --host, --port and --ray-address.")
    settings.access.check_address("0.0.0.0")  # as far as an application can tell, Serve's proxies listen everywhere
    named = [x._replace(path=Path(x.path).absolute()) for x in settings.find_plans()]
    plans = [Plan(x.path) for x in named]
    cluster.check(settings.engine, plans)
    shape = choose_shape(plans, cluster, settings.engine, settings.memory_mib)
    return bind_front(named, shape, settings.engine, settings.access, settings.max_queue, settings.drain_seconds)
