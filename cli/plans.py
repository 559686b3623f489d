"""Turn the PLAN or MODEL that a command was given into a plan's folder."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from precast.runtime.errors import OptionError, PlanError
from precast.runtime.plan.folder import Plan, is_plan

if TYPE_CHECKING:
    from precast.compiler.options import CompileOptions


def plan_for(name: str, quant: str | None, *, in_default_folder: bool = False, apart: bool = False) -> Path:
    """Return a plan as it is, or a model's plan, which is compiled if need be: with `apart`, in another process."""
    path = Path(name)
    if (
        is_plan(path)
        or not importlib.util.find_spec("precast.compiler")
        or (path.parts[:1] == ("artifacts",) and not path.exists())
    ):
        if quant and quant != (built := Plan(path).manifest.options["quant"]):
            raise OptionError(f"{path} holds only its {built} weights. For --quant {quant}, give its model instead.")
        return path
    from precast.compiler.incremental.on_demand import ensure_plan

    return ensure_plan(name, quant, in_default_folder=in_default_folder, build=_compile_apart if apart else None)


def _compile_apart(options: "CompileOptions") -> None:
    """Compile in a child process, so that a server does not keep the compiler in memory for as long as it runs."""
    import subprocess

    start = [sys.executable, "-P", "-c", "from precast.cli.main import main; raise SystemExit(main())"]
    flags = ["--no-eval", "--quant", str(options.quant), "-o", str(options.output)]
    flags += ["--revision", options.revision] if options.revision else []
    status = subprocess.run([*start, "compile", *flags, "--", options.model], stdout=subprocess.DEVNULL).returncode
    if status < 0:
        raise PlanError(f"Compiling {options.model} was ended by signal {-status}. Check that memory did not run out.")
    if status:
        raise typer.Exit(status)  # it has said why
