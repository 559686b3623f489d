"""Build a plan from a model, or add a target to a plan."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from precast.cli import arguments, display
from precast.cli.inspect import describe_plan, print_summary

MISSED_LIMIT = 1


def command(
    ctx: Context,
    model: Annotated[
        str | None,
        Argument(metavar="MODEL|NAME", help=f"{arguments.MODEL_HELP} Or one plan of precast.toml; by default all."),
    ] = None,
    revision: arguments.Revision = None,
    lora: Annotated[
        list[str] | None, Option(metavar="PATH", help="Merge the peft adapter in this folder into the model.")
    ] = None,
    output: Annotated[
        str | None, Option("-o", "--output", metavar="PLAN", help="By default, artifacts/<model>-<quant>.")
    ] = None,
    quant: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="int3 to int6, int8 (the default), fp8, none, or auto: a mix for --max-size-mib or --max-kld.",
        ),
    ] = None,
    target: Annotated[
        list[str] | None, Option(metavar="NAME", help="See `precast targets`; may be repeated. By default, cpu.")
    ] = None,
    max_context: Annotated[int | None, Option(metavar="N", help="By default, the model's limit.")] = None,
    kv_dtype: Annotated[
        str | None, Option(metavar="TYPE", help="k16v8 or fp16 (the default, by target); int8 or int4 for more tokens.")
    ] = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Fit to sample text: slower, and loses less.")] = False,
    calibration_text: Annotated[
        str | None, Option(metavar="FILE", help="Calibrate on this text, or on chats or documents in JSON or CSV.")
    ] = None,
    max_kld: Annotated[
        float | None, Option(metavar="X", help="Fail, replacing nothing, above this KL divergence.")
    ] = None,
    min_cosine: Annotated[
        float | None, Option(metavar="X", help="The same for an embedder, below this cosine.")
    ] = None,
    min_agreement: Annotated[
        float | None, Option(metavar="X", help="The same for a classifier or reranker, below this agreement.")
    ] = None,
    max_size_mib: Annotated[
        float | None, Option(metavar="N", help="The same if the weights would take more than this.")
    ] = None,
    no_eval: Annotated[bool, Option("--no-eval", help="Do not measure the loss.")] = False,
    dump_ir: Annotated[
        Path | None, Option(metavar="DIR", help="Write the IR after each stage and pass here, as text.")
    ] = None,
    config: arguments.Config = None,
    as_json: arguments.Json = False,
) -> int:
    from precast.compiler import QualityError
    from precast.compiler.incremental.project import named_plan, read_project
    from precast.compiler.incremental.replan import make_plan
    from precast.compiler.options import CompileOptions
    from precast.compiler.progress import Progress

    declared = None if model is None else named_plan(model, config)
    if declared and not config and declared.model == model and _flags_of_one_plan(ctx):
        declared = None  # a hub name that has no owner, such as gpt2
    if declared or model is None:
        _refuse_flags_of_one_plan(ctx)
    if model is None:
        plans = [replace(options, dump_ir=dump_ir and dump_ir / name) for name, options in read_project(config).items()]
    elif declared:
        plans = [replace(declared, dump_ir=dump_ir)]
    else:
        options = CompileOptions(
            model=model,
            revision=revision,
            lora=_one_adapter(lora),
            output=None if output is None else Path(output),
            quant=quant,
            targets=tuple(target or ()),
            max_context=max_context,
            kv_dtype=kv_dtype,
            calibrate=calibrate,
            calibration_text=None if calibration_text is None else Path(calibration_text),
            evaluate=not no_eval,
            max_kld=max_kld,
            min_cosine=min_cosine,
            min_agreement=min_agreement,
            max_size_mib=max_size_mib,
            dump_ir=dump_ir,
        )
        plans = [options]

    summaries = []
    for options in plans:
        try:
            summaries.append(describe_plan(make_plan(options, Progress(visible=True))))
        except QualityError as error:
            print(f"error: {options.output}: {error}" if model is None else f"error: {error}", file=sys.stderr)
    if not as_json:
        for summary in summaries:
            print_summary(summary)
    elif model is None:
        display.print_json(summaries)
    elif summaries:
        display.print_json(summaries[0])
    return 0 if len(summaries) == len(plans) else MISSED_LIMIT


def _one_adapter(given: list[str] | None) -> Path | None:
    from precast.runtime import OptionError

    if given and len(given) > 1:
        raise OptionError("A plan merges one --lora. For several, give them to `precast serve`.", field="lora")
    return Path(given[0]) if given else None


def _flags_of_one_plan(ctx: Context) -> list[str]:
    """Return the names of the flags that were given and that `precast.toml` sets for each of its plans."""
    given = [name for name, value in ctx.params.items() if value not in (None, ()) and value is not False]
    return [name for name in given if name not in ("model", "config", "dump_ir", "as_json")]


def _refuse_flags_of_one_plan(ctx: Context) -> None:
    from precast.runtime import OptionError

    if names := _flags_of_one_plan(ctx):
        flag = f"--{names[0].replace('_', '-')}"
        raise OptionError(f"{flag} needs a MODEL. Give one, or set it in precast.toml.", field=names[0])
