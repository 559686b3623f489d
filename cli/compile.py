"""Build a plan from a model, or add a target to a plan."""

import argparse
import sys

from precast.cli import arguments, display
from precast.cli.inspect import print_summary

MISSED_BUDGET = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, optional=True)
    parser.add_argument("-o", "--output", metavar="PLAN", help="the folder (default: artifacts/<model>-<quant>)")
    arguments.add_quant(parser, "int8", ", or auto for the smallest mix that meets --max-kld")
    parser.add_argument("--target", action="append", help="see `precast targets`; may be repeated (default: cpu)")
    parser.add_argument("--max-context", type=int, metavar="N", help="default: the model's limit")
    parser.add_argument("--kv-dtype", help="fp16 (the default), or int8 for about twice the tokens")
    parser.add_argument("--calibrate", action="store_true", help="fit the rounding to sample text: slower, loses less")
    parser.add_argument("--calibration-text", metavar="FILE", help="calibrate on this text, or on chats as JSON Lines")
    parser.add_argument("--max-kld", type=float, metavar="X", help="fail, replacing nothing, above this KL divergence")
    parser.add_argument("--no-eval", action="store_true", help="do not measure the loss")
    arguments.add_config(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from precast.compiler import QualityError, compile_model
    from precast.runtime import OptionError
    from precast.runtime.summary import summarize

    if args.model is None:
        return _compile_project(args)
    if args.config:
        raise OptionError("--config builds the plans that a file declares. Leave out MODEL.", field="config")

    try:
        plan = compile_model(
            args.model,
            args.output,
            quant=args.quant,
            targets=args.target or (),
            max_context=args.max_context,
            kv_dtype=args.kv_dtype,
            calibrate=args.calibrate,
            calibration_text=args.calibration_text,
            max_kld=args.max_kld,
            evaluate=not args.no_eval,
            revision=args.revision,
            progress=True,
        )
    except QualityError as error:
        print(f"error: {error}", file=sys.stderr)
        return MISSED_BUDGET
    (display.print_json if args.json else print_summary)(summarize(plan))
    return 0


def _compile_project(args: argparse.Namespace) -> int:
    from precast.compiler import QualityError
    from precast.compiler.progress import Progress
    from precast.compiler.project import read_project
    from precast.compiler.replan import update_plan
    from precast.runtime import OptionError
    from precast.runtime.summary import summarize

    general = ("command", "config", "json", "debug")
    for name in (
        name for name, value in vars(args).items() if value is not None and value is not False and name not in general
    ):
        raise OptionError(f"--{name.replace('_', '-')} needs a MODEL. Give one, or set it in precast.toml.", field=name)
    summaries, status = [], 0
    for spec in read_project(args.config).values():
        try:
            summaries.append(summarize(update_plan(spec, Progress(visible=True))))
        except QualityError as error:
            print(f"error: {spec.output}: {error}", file=sys.stderr)
            status = MISSED_BUDGET
    if args.json:
        display.print_json(summaries)
    for summary in () if args.json else summaries:
        print_summary(summary)
    return status
