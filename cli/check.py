"""Exit 1 if a plan is damaged or out of date. It builds nothing."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from precast.cli import arguments, display


def command(
    plan: Annotated[Path | None, Argument(metavar="PLAN", help="By default, every plan in precast.toml.")] = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="What to compare PLAN with; by default its source.")
    ] = None,
    revision: arguments.Revision = None,
    config: arguments.Config = None,
    as_json: arguments.Json = False,
) -> int:
    from precast.compiler.incremental.freshness import check_plan, check_spec
    from precast.compiler.incremental.project import find_project, read_project
    from precast.runtime import OptionError

    overridden = model or revision
    if overridden and plan is None:
        raise OptionError("--model and --revision are for one PLAN. Name it, or change precast.toml.")
    declared = plan is None or (not overridden and (config or find_project()))
    specs = {spec.output: spec for spec in read_project(config).values() if spec.output} if declared else {}
    if plan:
        specs = {path: spec for path, spec in specs.items() if path.resolve() == plan.resolve()}
    found = {path: check_spec(spec, path) for path, spec in specs.items()}
    if plan and not found:
        found = {plan: check_plan(plan, model, revision)}
    if as_json:
        display.print_json(
            [{"plan": str(path), "fresh": not own, "changes": list(map(asdict, own))} for path, own in found.items()]
        )
    else:
        for path, changes in found.items():
            print(f"{path} is {'stale' if changes else 'fresh'}", *changes, sep="\n  ")
    return int(any(found.values()))
