"""Write a model as ONNX, with its tokenizer."""

import argparse

from precast.cli import arguments, display


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the folder to write")
    arguments.add_quant(parser, "none")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from precast.compiler import export_model

    path = export_model(args.model, args.output, quant=args.quant or "none", revision=args.revision, progress=True)
    size = sum(file.stat().st_size for file in path.parent.iterdir())
    if args.json:
        display.print_json({"model": str(path), "bytes": size})
    else:
        print(f"{path} ({display.size(size)} with its data and tokenizer)")
