"""Show the build cache, or prune it."""

import argparse

from precast.cli import arguments, display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prune", type=float, metavar="MIB", help="keep at most this much, the last used; 0 empties it"
    )
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from numbers import Real

    from precast.compiler import cache
    from precast.runtime.params import check_number

    freed = 0
    if args.prune is not None:
        check_number("--prune", args.prune, Real, 0)
        freed = cache.prune(args.prune * 2**20)
    stages = cache.usage()
    if args.json:
        display.print_json({"folder": str(cache.cache_folder()), "stages": stages, "freed_bytes": freed})
        return
    total = display.size(sum(stage["bytes"] for stage in stages.values()))
    print(f"{cache.cache_folder()}: {total}" + (f", after freeing {display.size(freed)}" if freed else ""))
    display.print_table(
        [(name, f"{own['entries']} entries", display.size(own["bytes"])) for name, own in stages.items()]
    )
