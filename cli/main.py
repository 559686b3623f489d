"""Run one command, and turn errors into messages and exit codes."""

import difflib
import importlib.util
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from precast.cli.parsing import Command

HAS_COMPILER = importlib.util.find_spec("precast.compiler") is not None  # a deployed package has none
_BUILDING = ("compile", "export", "eval", "check", "diff", "package", "list", "remove", "cache", "targets")
COMMANDS = ("run", "embed", "serve", "bench", "inspect", *(_BUILDING if HAS_COMPILER else ()))
"""Each is a module of this folder, whose docstring is its help and whose `command` runs it."""
BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `precast` command, and return its exit code."""
    if argv is None:
        _own_the_process()
        argv = sys.argv[1:]
    named = next((word for word in argv if word != "--debug"), "")
    group = build_group([named] if named in COMMANDS else COMMANDS)
    try:
        return int(group.main(argv, "precast", standalone_mode=False) or 0)
    except typer.TyperException as error:
        print(f"error: {_describe_misuse(error)}", file=sys.stderr)
        return BAD_INPUT


def build_group(names: Sequence[str]) -> TyperGroup:
    """Return the command line with only these commands, since each that is loaded delays the start."""
    app = typer.Typer(cls=_Precast, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback(invoke_without_command=True)(_precast)
    for name in names:
        module = importlib.import_module(f"precast.cli.{name}")
        app.command(name, cls=Command, help=module.__doc__)(module.command)
    group = typer.main.get_command(app)
    assert isinstance(group, TyperGroup)
    debug = next(option for option in group.params if option.name == "debug")
    for command in group.commands.values():
        command.params.append(debug)
    return group


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("precast", getattr(sys.modules["precast"], "__version__", None) or version("precast"))
        raise typer.Exit


def _remember_debug(ctx: typer.Context, wanted: bool) -> None:
    if wanted:
        ctx.meta["debug"] = True


def _precast(
    ctx: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
    debug: Annotated[
        bool,
        typer.Option("--debug", callback=_remember_debug, expose_value=False, help="Show a traceback with an error."),
    ] = False,
) -> None:
    """Compile language models ahead of time, and run them."""
    if ctx.invoked_subcommand is None:
        print(ctx.get_help())
        raise typer.Exit(BAD_INPUT)


class _Precast(TyperGroup):
    """Handles a command's errors before Typer, whose exit code for a closed pipe is that of a failed check."""

    def invoke(self, ctx: Any) -> Any:
        try:
            status = super().invoke(ctx)
            sys.stdout.flush()
            return status
        except (typer.TyperException, typer.Exit):
            raise
        except KeyboardInterrupt:
            print("\nInterrupted.", file=sys.stderr)
            return 128 + signal.SIGINT
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except Exception as error:
            from precast.runtime.errors import PrecastError

            if ctx.meta.get("debug"):
                raise
            expected = isinstance(error, PrecastError | OSError)
            message = error if expected else f"{error!r}. This is a bug in Precast; --debug shows where."
            print(f"error: {message}", file=sys.stderr)
            return BAD_INPUT


def _describe_misuse(error: typer.TyperException) -> str:
    ctx = getattr(error, "ctx", None)
    message = error.format_message().rstrip(".")
    if ctx and hasattr(error, "possibilities"):  # an unknown flag, where Typer would offer --system for --temp
        typed = getattr(error, "option_name", "").lstrip("-").lower()
        flags = [flag[2:] for option in ctx.command.get_params(ctx) for flag in option.opts if flag.startswith("--")]
        containing = [flag for flag in flags if typed in flag and len(typed) > 2]
        nearest = difflib.get_close_matches(typed, containing or flags, n=1, cutoff=0 if containing else 0.5)
        message = f"{error.message}. Did you mean '--{nearest[0]}'?" if nearest else error.message
    return message if message.endswith("?") else f"{message}. See `{ctx.command_path if ctx else 'precast'} --help`."


def _own_the_process() -> None:
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):  # models write any character, whatever the locale
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # TVM imports it if it is there, which takes seconds
