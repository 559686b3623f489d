"""Parse the command line, run one command, and turn errors into messages and exit codes."""

import argparse
import importlib.util
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from precast.cli import bench, cache, check, compile, diff, eval, export, inspect, package, run, serve, targets

HAS_COMPILER = importlib.util.find_spec("precast.compiler") is not None  # a deployed package has none
_BUILDING = (compile, export, eval, check, diff, package, cache, targets) if HAS_COMPILER else ()
COMMANDS = {module.__name__.rpartition(".")[2]: module for module in (*_BUILDING, run, serve, bench, inspect)}
BAD_INPUT = 2


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("precast", getattr(sys.modules["precast"], "__version__", None) or version("precast"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    """Abbreviated flags are off, since a new flag would make old ones ambiguous."""
    parser = argparse.ArgumentParser(
        prog="precast", description="Compile language models ahead of time, and run them.", allow_abbrev=False
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--debug", action="store_true", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    parser.add_argument("--debug", action="store_true", help="show a traceback with an error")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The `precast` command."""
    args = build_parser().parse_args(argv)
    if argv is None:
        _own_the_process()
    try:
        from precast.runtime.errors import PrecastError

        try:
            status = int(COMMANDS[args.command].run(args) or 0)
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except Exception as error:
            if args.debug:
                raise
            expected = isinstance(error, PrecastError | OSError)
            message = error if expected else f"{error!r}. This is a bug in Precast; --debug shows where."
            print(f"error: {message}", file=sys.stderr)
            return BAD_INPUT
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _own_the_process() -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):  # models write any character, whatever the locale
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # TVM imports it if it is there, which takes seconds
