"""Show what differs between two plans."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from precast.cli import arguments, display

MOST_FORMAT_ROWS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", type=Path)
    parser.add_argument("new", metavar="NEW", type=Path)
    parser.add_argument("--speed", action="store_true", help="also time both plans here")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--markdown", action="store_true", help="print a table for a pull request")
    arguments.add_json(style)


def run(args: argparse.Namespace) -> None:
    from precast.compiler.diff import diff_plans

    rows = diff_plans(args.old, args.new, speed=args.speed)
    if args.json:
        display.print_json(list(map(asdict, rows)))
        return
    hidden = [row for row in rows if row.section == "formats"][MOST_FORMAT_ROWS:]
    table = [["", "", str(args.old), str(args.new), "change"]]
    for row in rows:
        if row not in hidden:
            table.append([row.section, row.name, _shown(row.old), _shown(row.new), _change(row.old, row.new)])
        elif row is hidden[0]:
            table.append([row.section, f"{len(hidden)} more, which --json lists", "", "", ""])
    if args.markdown:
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
