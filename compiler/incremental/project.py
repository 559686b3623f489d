"""Read `precast.toml`, which declares a project's plans."""

import difflib
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from precast.compiler.options import Options
from precast.compiler.source.find import HUB_NAME
from precast.compiler.source.hub import ADDRESS
from precast.compiler.source.text_file import read_text
from precast.compiler.spec import Spec
from precast.runtime.errors import OptionError
from precast.targets.catalog import resolve_targets

FILE_NAME = "precast.toml"
BACKSLASH_REMEDY = "In double quotes a backslash starts an escape: write paths with / or in single quotes."


class _Table(msgspec.Struct, kw_only=True):
    model: Annotated[str, msgspec.Meta(min_length=1)]
    revision: str | None = None
    output: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    quant: str | None = None
    targets: tuple[str, ...] = ()
    max_context: int | None = None
    kv_dtype: str | None = None
    calibrate: bool = False
    calibration_text: str | None = None
    evaluate: bool = True
    max_kld: float | None = None
    max_size_mib: Annotated[float, msgspec.Meta(gt=0)] | None = None


def find_project() -> Path | None:
    """The nearest `precast.toml`, in the working folder or above it."""
    ups = (Path(*[".."] * count) / FILE_NAME for count in range(len(Path.cwd().parts)))
    return next((path for path in ups if path.is_file()), None)


def read_project(path: Path | None) -> dict[str, Spec]:
    """The plans by name, with paths taken from the file's folder."""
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
    specs = {name: _read_table(name, table, path) for name, table in tables.items()}
    outputs = [Path(spec.output or "").resolve() for spec in specs.values()]
    for number, output in enumerate(outputs):
        if any(output.is_relative_to(other) for other in outputs[:number] + outputs[number + 1 :]):
            raise OptionError(f"In {path}, {output} is the output of two plans. Give each its own.", field="output")
    return specs


def _remedy(text: str, error: tomllib.TOMLDecodeError) -> str:
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "Replace the curly quotes with straight ones."
    return BACKSLASH_REMEDY if "\\" in line else "Correct it."


def _read_table(name: str, fields: dict[str, Any], path: Path) -> Spec:
    where = f"{path}, [plans.{name}]"
    _require_known(fields, _Table.__struct_fields__, where)

    def beside(relative: str) -> Path:
        if re.search(r"[\x00-\x1f]", relative):
            raise OptionError(f"In {where}, {relative!r} holds a control character. {BACKSLASH_REMEDY}", field="config")
        return path.parent / Path(relative.replace("\\", "/")).expanduser()

    try:
        table = msgspec.convert(fields, _Table)
        resolve_targets(table.targets)
        options = Options(
            quant=table.quant,
            max_context=table.max_context,
            kv_dtype=table.kv_dtype,
            calibrate=table.calibrate or table.calibration_text is not None,
            max_kld=table.max_kld,
            evaluate=table.evaluate,
        ).for_new_plan()
    except (msgspec.ValidationError, OptionError) as error:
        raise OptionError(f"In {where}: {str(error).replace('`$.', '`')}", field="config") from None
    is_name = HUB_NAME.fullmatch(table.model) or ADDRESS.fullmatch(table.model)
    on_hub = is_name and not beside(table.model.partition("/")[0]).exists()
    return Spec(
        model=table.model if on_hub else str(beside(table.model).absolute()),
        output=beside(table.output or f"artifacts/{name}"),
        revision=table.revision,
        targets=table.targets,
        options=options,
        calibration_text=beside(table.calibration_text) if table.calibration_text else None,
        max_size_mib=table.max_size_mib,
    )


def _require_known(fields: dict[str, Any], known: Iterable[str], where: str) -> None:
    for key in fields:
        if key not in known:
            (nearest,) = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)
            raise OptionError(f"{where} has an unknown key '{key}'. Did you mean '{nearest}'?", field=key)
