"""List the targets that can be built, and which of them run here."""

import argparse

from precast.cli import arguments, display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from precast.targets.registry import TARGETS, find_targets

    (default,) = find_targets(["cpu"])
    rows = [
        {"name": name, "default": target is default, "unmet": target.needs.unmet()} for name, target in TARGETS.items()
    ]
    if args.json:
        display.print_json(rows)
    else:
        runs = {False: "runs here", True: "runs here (the default)"}
        display.print_table([(row["name"], row["unmet"] or runs[bool(row["default"])]) for row in rows])
