"""Write a plan with only what running it needs."""

import argparse
from pathlib import Path

from precast.cli import arguments, display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", type=Path)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="the folder to write")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from precast.compiler.package import package_plan

    package_plan(args.plan, args.output)
    size = sum(path.stat().st_size for path in args.output.rglob("*") if path.is_file())
    if args.json:
        display.print_json({"package": str(args.output), "bytes": size})
    else:
        print(f"{args.output} ({display.size(size)}). There, run:")
        print("  pip install -r requirements.txt\n  python -m precast serve plan")
