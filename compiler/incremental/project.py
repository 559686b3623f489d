"""Read `precast.toml`, which declares a project's plans."""

import dataclasses
import difflib
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from precast.compiler.options import CompileOptions
from precast.compiler.source.find import HUB_NAME
from precast.compiler.source.hub import ADDRESS
from precast.compiler.source.text_file import read_text
from precast.runtime.errors import OptionError

FILE_NAME = "precast.toml"
KEYS = tuple(field.name for field in dataclasses.fields(CompileOptions) if field.name != "dump_ir")
BACKSLASH_REMEDY = "In double quotes a backslash starts an escape: write paths with / or in single quotes."


def find_project() -> Path | None:
    """Return the nearest `precast.toml`, in the working folder or above it."""
    candidates = (Path(*[".."] * count) / FILE_NAME for count in range(len(Path.cwd().parts)))
    return next((path for path in candidates if path.is_file()), None)


def read_project(path: Path | None) -> dict[str, CompileOptions]:
    """Return each plan's options by its name, with defaults filled in and paths taken from the file's folder."""
    if (path := path or find_project()) is None:
        raise OptionError(f"There is no {FILE_NAME} here or above. Name a model or plan, or write one (docs/ci.md).")
    text = read_text(path, "config")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise OptionError(f"{path} is not valid TOML: {error}. {_remedy(text, error)}", field="config") from None
    _require_known(document, ["plans"], str(path))
    tables = document.get("plans")
    if not isinstance(tables, dict) or not tables or not all(isinstance(table, dict) for table in tables.values()):
        raise OptionError(f"{path} should have a table for each plan, headed [plans.NAME].", field="plans")
    plans = {name: _read_table(name, table, path) for name, table in tables.items()}
    outputs = [options.output.resolve() for options in plans.values() if options.output]
    for number, output in enumerate(outputs):
        if any(output.is_relative_to(other) for other in outputs[:number] + outputs[number + 1 :]):
            raise OptionError(f"In {path}, {output} is the output of two plans. Give each its own.", field="output")
    return plans


def named_plan(name: str, path: Path | None) -> CompileOptions | None:
    """Return the plan of this name, which a file given as `path` must have. Otherwise a name on disk is no plan's."""
    if path is None and ("/" in name or Path(name).exists() or find_project() is None):
        return None
    plans = read_project(path)
    if path and name not in plans:
        raise OptionError(f"{path} has no plan '{name}'. Choose from {', '.join(plans)}.", field="config")
    return plans.get(name)


def _read_table(name: str, table: dict[str, Any], path: Path) -> CompileOptions:
    where = f"{path}, [plans.{name}]"
    _require_known(table, KEYS, where)
    try:
        fields = {"output": f"artifacts/{name}", **table}
        if fields.get("calibration_text") == "":  # calibrate, on text that the model samples itself
            fields |= {"calibration_text": None, "calibrate": True}
        options = msgspec.convert(fields, CompileOptions, dec_hook=lambda _, text: _path_from(path.parent, text))
        is_name = HUB_NAME.fullmatch(options.model) or ADDRESS.fullmatch(options.model)
        if not is_name or _path_from(path.parent, options.model.partition("/")[0]).exists():
            options = dataclasses.replace(options, model=str(_path_from(path.parent, options.model).absolute()))
        return options.for_model()
    except (msgspec.ValidationError, OptionError) as error:
        raise OptionError(f"In {where}: {str(error).replace('`$.', '`')}", field="config") from None


def _path_from(folder: Path, text: object) -> Path:
    """Return the path that a value in the file means, with either kind of slash."""
    if not isinstance(text, str) or not text:
        raise OptionError("Expected a path")
    if re.search(r"[\x00-\x1f]", text):
        raise OptionError(f"{text!r} holds a control character. {BACKSLASH_REMEDY}")
    return folder / Path(text.replace("\\", "/")).expanduser()


def _require_known(table: dict[str, Any], known: Iterable[str], where: str) -> None:
    if unknown := [key for key in table if key not in known]:
        (nearest,) = difflib.get_close_matches(unknown[0].lower(), known, n=1, cutoff=0)
        raise OptionError(f"{where} has an unknown key '{unknown[0]}'. Did you mean '{nearest}'?", field=unknown[0])


def _remedy(text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "Replace the curly quotes with straight ones."
    return BACKSLASH_REMEDY if "\\" in line else "Correct it."
