"""Show the build cache, or prune it."""

from typing import Annotated

from typer import Option

from precast.cli import arguments, display


def command(
    prune: Annotated[float | None, Option(metavar="MIB", help="Keep this much, the last used; 0 empties it.")] = None,
    as_json: arguments.Json = False,
) -> None:
    from numbers import Real

    from precast.compiler.cache import usage
    from precast.runtime.params import check_number
    from precast.runtime.system.user_cache import cache_folder

    freed = 0
    if prune is not None:
        check_number("--prune", prune, Real, 0)
        freed = usage.prune(prune * 2**20)
    stages = usage.usage()
    if as_json:
        display.print_json({"folder": str(cache_folder()), "stages": stages, "freed_bytes": freed})
        return
    total = display.size(sum(stage["bytes"] for stage in stages.values()))
    print(f"{cache_folder()}: {total}" + (f", after freeing {display.size(freed)}" if freed else ""))
    display.print_table(
        [(name, f"{own['entries']} entries", display.size(own["bytes"])) for name, own in stages.items()]
    )
