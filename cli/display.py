"""Print results as tables or as JSON."""

import sys
from collections.abc import Sequence
from typing import Any

UNWRAPPED = 1 << 16  # a width for pipes and files, where a row stays one line


def print_json(value: Any) -> None:
    """Print structs, dataclasses or plain data as JSON."""
    from precast.runtime.plan.json_text import format_json

    print(format_json(value, indent=2).decode())


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print left-aligned columns, wrapped to fit a terminal. A cell is plain text, never markup."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    if not rows:
        return
    table = Table.grid(*(Column(overflow="fold") for _ in rows[0]), padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console() if sys.stdout.isatty() else Console(width=UNWRAPPED, height=UNWRAPPED)
    for line in console.render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def size(count: float) -> str:
    """Return a number of bytes in the unit that suits it."""
    unit, scale = next(((u, s) for u, s in (("GiB", 2**30), ("MiB", 2**20)) if count >= s), ("KiB", 2**10))
    return f"{count / scale:.1f} {unit}"
