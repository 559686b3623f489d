"""Build a plan from a model, or add a target to a plan."""

import argparse

from precast.cli import arguments, display
from precast.cli.inspect import print_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("-o", "--output", metavar="PLAN", help="the folder (default: artifacts/<model>-<quant>)")
    arguments.add_quant(parser, "int8")
    parser.add_argument("--target", action="append", help="see `precast targets`; may be repeated (default: cpu)")
    parser.add_argument("--max-context", type=int, metavar="N", help="default: the model's limit")
    parser.add_argument("--kv-dtype", help="fp16 (the default), or int8 for about twice the tokens")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from precast.compiler import compile_model
    from precast.runtime.summary import summarize

    plan = compile_model(
        args.model,
        args.output,
        quant=args.quant,
        targets=args.target or (),
        max_context=args.max_context,
        kv_dtype=args.kv_dtype,
        revision=args.revision,
        progress=True,
    )
    (display.print_json if args.json else print_summary)(summarize(plan))
