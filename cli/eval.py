"""Measure how far a plan's predictions are from the unquantized model's."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from precast.cli import arguments, display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: built-in prose, code and several languages")
    parser.add_argument("--model", metavar="MODEL", help="what to compare with (default: the plan's source)")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from precast.compiler.evaluate.meter import evaluate_plan
    from precast.compiler.evaluate.texts import Text
    from precast.compiler.progress import Progress

    text = Text.read(args.text) if args.text else Text.builtin(quick=False)
    quality = evaluate_plan(Path(args.plan), text, args.model, Progress(visible=True))
    (display.print_json if args.json else print_quality)(dataclasses.asdict(quality))


def print_quality(quality: dict[str, Any]) -> None:
    bands = ", ".join(f"{kld:.3g} at {band}" for band, kld in quality["kld_by_position"].items())
    rows = [
        (
            "Measured",
            f"{quality['target'] or 'the quantized graph'} on {quality['tokens']:,} tokens, {quality['text']}",
        ),
        ("KLD", f"{quality['kld']:.3g} mean, {quality['kld_p99']:.3g} at the 99th percentile"),
        ("By position", bands),
        ("Same top token", f"{quality['top_token_agreement']:.1%}"),
        ("Perplexity", f"{quality['perplexity']:.3f}, against the model's {quality['reference_perplexity']:.3f}"),
        *(("Note", caveat) for caveat in caveats(quality)),
    ]
    display.print_table(rows)


def caveats(quality: dict[str, Any]) -> list[str]:
    """What the figures leave out."""
    said = []
    if quality["target"] is None:
        said.append("No target could run, so this is the quantized graph's loss, without the kernels' own rounding.")
    if quality["reference_is_quantized"]:
        said.append("The model came quantized, and that loss is not counted. Give the original to `eval --model`.")
    return said
