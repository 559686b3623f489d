"""Write a model as ONNX, with its tokenizer."""

from typing import Annotated

from typer import Argument, Option

from precast.cli import arguments, display


def command(
    model: Annotated[str, Argument(metavar="MODEL", help=arguments.MODEL_HELP)],
    output: arguments.OutputFolder,
    revision: arguments.Revision = None,
    quant: Annotated[str, Option(metavar="FORMAT", help="none, int8, int6, int5, int4, int3 or fp8.")] = "none",
    as_json: arguments.Json = False,
) -> None:
    from precast.compiler import export_model

    path = export_model(model, output, quant=quant, revision=revision, progress=True)
    size = sum(file.stat().st_size for file in path.parent.iterdir())
    if as_json:
        display.print_json({"model": str(path), "bytes": size})
    else:
        print(f"{path} ({display.size(size)} with its data and tokenizer)")
