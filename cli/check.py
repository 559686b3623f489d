"""Exit 1 if a plan is damaged or out of date. It builds nothing."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from precast.cli import arguments, display


def command(
    plan: Annotated[
        Path | None, Argument(metavar="PLAN|NAME", help="A folder, or one plan of precast.toml; by default all.")
    ] = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="What to compare PLAN with; by default its source.")
    ] = None,
    revision: arguments.Revision = None,
    config: arguments.Config = None,
    as_json: arguments.Json = False,
) -> int:
    from precast.compiler.incremental.freshness import check_declared_plan, check_plan
    from precast.compiler.incremental.project import find_project, named_plan, read_project
    from precast.runtime import OptionError

    overridden = model or revision
    if overridden and plan is None:
        raise OptionError("--model and --revision are for one PLAN. Name it, or change precast.toml.")
    if plan and not plan.exists() and len(plan.parts) == 1 and (named := named_plan(plan.name, config)):
        plan = named.output
    declared = {}
    if plan is None or (not overridden and (config or find_project())):
        declared = {options.output: options for options in read_project(config).values() if options.output}
    if plan:
        declared = {path: options for path, options in declared.items() if path.resolve() == plan.resolve()}
    found = {path: check_declared_plan(path, options) for path, options in declared.items()}
    if plan and not found:
        found = {plan: check_plan(plan, model, revision)}
    if as_json:
        display.print_json([{"plan": str(path), "fresh": not own, "changes": own} for path, own in found.items()])
    else:
        for path, changes in found.items():
            print(f"{path} is {'stale' if changes else 'fresh'}", *changes, sep="\n  ")
    return int(any(found.values()))
