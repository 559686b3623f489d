"""Exit 1 if a plan is damaged or out of date. It builds nothing."""

import argparse
from dataclasses import asdict
from pathlib import Path

from precast.cli import arguments, display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", type=Path, nargs="?", help="default: every plan in precast.toml")
    parser.add_argument("--model", help="what to compare PLAN with (default: what it was built from)")
    parser.add_argument("--revision", help="the branch, tag or commit of a hub model")
    arguments.add_config(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from precast.compiler.freshness import check_plan, check_spec
    from precast.compiler.project import find_project, read_project
    from precast.runtime import OptionError

    overridden = args.model or args.revision
    if overridden and args.plan is None:
        raise OptionError("--model and --revision are for one PLAN. Name it, or change precast.toml.")
    declared = args.plan is None or (not overridden and (args.config or find_project()))
    specs = {spec.output: spec for spec in read_project(args.config).values() if spec.output} if declared else {}
    if args.plan:
        specs = {path: spec for path, spec in specs.items() if path.resolve() == args.plan.resolve()}
    found = {path: check_spec(spec, path) for path, spec in specs.items()}
    found = found or {args.plan: check_plan(args.plan, args.model, args.revision)}
    if args.json:
        display.print_json(
            [{"plan": str(path), "fresh": not own, "changes": list(map(asdict, own))} for path, own in found.items()]
        )
    else:
        for path, changes in found.items():
            print(f"{path} is {'stale' if changes else 'fresh'}", *changes, sep="\n  ")
    return int(any(found.values()))
