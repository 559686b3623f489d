"""Show what differs between two plans."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from precast.cli import arguments, display
from precast.cli.parsing import at_most_one

MAX_FORMAT_ROWS = 12


def command(
    old: Annotated[Path, Argument(metavar="OLD", help="The earlier plan.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The later plan.")],
    speed: Annotated[bool, Option("--speed", help="Also time both plans here.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print a table for a pull request.")] = False,
    as_json: arguments.Json = False,
) -> None:
    from precast.compiler.plan.diff import diff_plans

    at_most_one({"--markdown": markdown, "--json": as_json})
    rows = diff_plans(old, new, speed=speed)
    if as_json:
        display.print_json(rows)
        return
    hidden = [row for row in rows if row.section == "formats"][MAX_FORMAT_ROWS:]
    table = [["", "", str(old), str(new), "change"]]
    for row in rows:
        if row not in hidden:
            table.append([row.section, row.name, _shown(row.old), _shown(row.new), _change(row.old, row.new)])
        elif row is hidden[0]:
            table.append([row.section, f"{len(hidden)} more, which --json lists", "", "", ""])
    if markdown:
        for cells in (table[0], ["---"] * len(table[0]), *table[1:]):
            print("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    else:
        display.print_table(table)


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def _change(old: Any, new: Any) -> str:
    return f"{new / old - 1:+.1%}" if old and old != new and {type(old), type(new)} <= {int, float} else ""
