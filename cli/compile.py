"""Build a plan from a model, or add a target to a plan."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from precast.cli import arguments, display
from precast.cli.inspect import describe_plan, print_summary

MISSED_BUDGET = 1


def command(
    ctx: Context,
    model: Annotated[
        str | None, Argument(metavar="MODEL", help=f"{arguments.MODEL_HELP} By default, every plan in precast.toml.")
    ] = None,
    revision: arguments.Revision = None,
    output: Annotated[
        str | None, Option("-o", "--output", metavar="PLAN", help="By default, artifacts/<model>-<quant>.")
    ] = None,
    quant: Annotated[
        str | None,
        Option(metavar="FORMAT", help="none, int8 (the default), int4, fp8, or auto: the smallest mix in --max-kld."),
    ] = None,
    target: Annotated[
        list[str] | None, Option(metavar="NAME", help="See `precast targets`; may be repeated. By default, cpu.")
    ] = None,
    max_context: Annotated[int | None, Option(metavar="N", help="By default, the model's limit.")] = None,
    kv_dtype: Annotated[
        str | None, Option(metavar="TYPE", help="fp16 (the default), or int8 for about twice the tokens.")
    ] = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Fit to sample text: slower, and loses less.")] = False,
    calibration_text: Annotated[
        str | None, Option(metavar="FILE", help="Calibrate on this text, or on chats or documents in JSON or CSV.")
    ] = None,
    max_kld: Annotated[
        float | None, Option(metavar="X", help="Fail, replacing nothing, above this KL divergence.")
    ] = None,
    no_eval: Annotated[bool, Option("--no-eval", help="Do not measure the loss.")] = False,
    config: arguments.Config = None,
    as_json: arguments.Json = False,
) -> int:
    from precast.compiler import QualityError, compile_model
    from precast.runtime import OptionError

    if model is None:
        for name, value in ctx.params.items():
            if value not in (None, ()) and value is not False and name not in ("config", "as_json"):
                flag = f"--{name.replace('_', '-')}"
                raise OptionError(f"{flag} needs a MODEL. Give one, or set it in precast.toml.", field=name)
        return _compile_project(config, as_json)
    if config:
        raise OptionError("--config builds the plans that a file declares. Leave out MODEL.", field="config")

    try:
        plan = compile_model(
            model,
            output,
            quant=quant,
            targets=target or (),
            max_context=max_context,
            kv_dtype=kv_dtype,
            calibrate=calibrate,
            calibration_text=calibration_text,
            max_kld=max_kld,
            evaluate=not no_eval,
            revision=revision,
            progress=True,
        )
    except QualityError as error:
        print(f"error: {error}", file=sys.stderr)
        return MISSED_BUDGET
    (display.print_json if as_json else print_summary)(describe_plan(plan))
    return 0


def _compile_project(config: Path | None, as_json: bool) -> int:
    from precast.compiler import QualityError
    from precast.compiler.incremental.project import read_project
    from precast.compiler.incremental.replan import update_plan
    from precast.compiler.progress import Progress

    summaries, status = [], 0
    for spec in read_project(config).values():
        try:
            summaries.append(describe_plan(update_plan(spec, Progress(visible=True))))
        except QualityError as error:
            print(f"error: {spec.output}: {error}", file=sys.stderr)
            status = MISSED_BUDGET
    if as_json:
        display.print_json(summaries)
    for summary in () if as_json else summaries:
        print_summary(summary)
    return status
