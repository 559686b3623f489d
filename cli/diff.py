"""Show what differs between two plans."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from precast.cli import arguments, display
from precast.cli.parsing import at_most_one

if TYPE_CHECKING:
    from precast.compiler.plan.diff import Row

MAX_TENSOR_ROWS = 12
MISSED_LIMIT = 1


def command(
    old: Annotated[Path, Argument(metavar="OLD", help="The earlier plan.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The later plan.")],
    text: Annotated[Path | None, Option(metavar="FILE", help="Also measure both plans' perplexity on this.")] = None,
    max_perplexity_increase: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit 1 if NEW's on --text is higher than OLD's by more.")
    ] = None,
    speed: Annotated[bool, Option("--speed", help="Also time both plans here.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print a table for a pull request.")] = False,
    as_json: arguments.Json = False,
) -> int:
    from numbers import Real

    from precast.compiler.plan.diff import diff_plans
    from precast.runtime import OptionError
    from precast.runtime.params import check_number

    at_most_one({"--markdown": markdown, "--json": as_json})
    if (allowed := max_perplexity_increase) is not None:
        check_number("--max-perplexity-increase", allowed, Real, 0)
        if text is None:
            raise OptionError("--max-perplexity-increase needs a text to measure on. Add --text FILE.", field="text")
    measured = [] if text is None else [_perplexity(old, new, text)]
    rows = diff_plans(old, new, speed=speed) + measured
    if as_json:
        display.print_json(rows)
    else:
        _print_rows(rows, old, new, markdown)
    if allowed is None or (row := measured[0]).new <= row.old * (1 + allowed / 100):
        return 0
    rise = f"from {row.old:.4f} to {row.new:.4f} ({row.new / row.old - 1:+.2%})"
    print(f"error: perplexity on {text} went {rise}, and may rise by {allowed:g}%.", file=sys.stderr)
    return MISSED_LIMIT


def _perplexity(old: Path, new: Path, text: Path) -> "Row":
    from precast.compiler.evaluate.perplexity import perplexities
    from precast.compiler.evaluate.texts import Text
    from precast.compiler.plan.diff import Row
    from precast.compiler.progress import Progress

    return Row("text", f"perplexity on {text}", *perplexities([old, new], Text.read(text), Progress(visible=True)))


def _print_rows(rows: list["Row"], old: Path, new: Path, markdown: bool) -> None:
    long = {name: [row for row in rows if row.section == name][MAX_TENSOR_ROWS:] for name in ("formats", "tensors")}
    texts_differ = any(row.section == "quality" and row.name == "text" and row.old != row.new for row in rows)
    table = [["", "", str(old), str(new), "change"]]
    for row in rows:
        hidden = long.get(row.section, [])
        if row not in hidden:
            change = "" if texts_differ and row.section == "quality" else _change(row.old, row.new)
            table.append([row.section, row.name, _shown(row.old), _shown(row.new), change])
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
