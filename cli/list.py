"""Show the plans that `run`, `serve` and `bench` have compiled into the cache."""

from precast.cli import arguments, display


def command(as_json: arguments.Json = False) -> None:
    from precast.compiler.incremental.on_demand import cached_plans

    plans = list(cached_plans())
    if as_json:
        display.print_json([{**vars(plan), "path": str(plan.path)} for plan in plans])
    elif not plans:
        print("The cache has no plans. `precast run MODEL` or `precast serve MODEL` makes one.")
    else:
        rows = [
            (x.model, x.quant or "damaged", x.task or "", display.size(x.bytes), f"{x.last_used.astimezone():%F %R}")
            for x in plans
        ]
        display.print_table([("MODEL", "QUANT", "TASK", "SIZE", "LAST USED"), *rows])
