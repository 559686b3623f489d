"""Show what a plan holds and what it needs."""

import argparse
from typing import Any

from precast.cli import arguments, display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from precast.runtime.summary import summarize

    (display.print_json if args.json else print_summary)(summarize(args.plan))


def print_summary(plan: dict[str, Any]) -> None:
    formats = ", ".join(f"{count / plan['parameters']:.0%} {name}" for name, count in plan["formats"].items())
    rows = [
        ("Plan", f"{plan['path']} (format {plan['format']})"),
        ("Model", f"{plan['name']}: {plan['parameters'] / 1e6:,.1f}M parameters in {plan['layers']} layers"),
        ("Weights", f"{display.size(plan['weight_bytes'])}, {plan['bits_per_weight']:.2f} bits a weight ({formats})"),
        ("Context", f"{plan['max_context']:,} tokens, at {display.size(plan['kv_bytes_per_token'])} of KV cache each"),
        *(("Target", f"{target['name']}: {target['unmet'] or 'runs here'}") for target in plan["targets"]),
        *(("Note", note) for note in plan["notes"]),
    ]
    display.print_table(rows)
