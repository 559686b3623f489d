"""List the targets that can be built, and which of them run here."""

from precast.cli import arguments, display


def command(as_json: arguments.Json = False) -> None:
    from precast.targets.catalog import NEEDS, resolve_targets

    (default,) = resolve_targets(["cpu"])
    rows = [{"name": name, "default": name == default, "unmet": needs.unmet()} for name, needs in NEEDS.items()]
    if as_json:
        display.print_json(rows)
    else:
        runs = {False: "runs here", True: "runs here (the default)"}
        display.print_table([(row["name"], row["unmet"] or runs[bool(row["default"])]) for row in rows])
