"""`compile --dump-ir`: write the IR after each stage and pass, as numbered text files."""

import itertools
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from precast.runtime.errors import OptionError

HEADER = b"# precast compile --dump-ir: "  # every file starts so, which tells it from the user's own
PATTERN = "[0-9][0-9][0-9]-*.txt"


class IrDump:
    """One build's dump, which replaces any earlier dump in its folder. With no folder, it writes nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._numbers = itertools.count(1)
        for path in earlier_dump(folder) if folder else ():
            path.unlink()

    def graph(self, name: str, model: ir.Model) -> None:
        """Write an ONNX graph. Its weights appear by name, type and shape, and are not read."""
        if self._folder:
            self._write(self._folder, f"onnx-{name}", str(model))

    def stage(self, stage: str) -> Callable[[str, str], None] | None:
        """Return the callback that a stage gives each pass's name and text to, or None if nothing is dumped."""
        folder = self._folder
        return (lambda name, text: self._write(folder, f"{stage}-{name}", text)) if folder else None

    def _write(self, folder: Path, name: str, text: str) -> None:
        with (folder / f"{next(self._numbers):03}-{name}.txt").open("xb") as file:
            file.writelines([HEADER, f"{name}\n{text.rstrip()}\n".encode()])


def earlier_dump(folder: Path) -> list[Path]:
    """Create the folder, and return the files of any earlier dump in it. Raise if another file is named like them."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        paths = sorted(folder.glob(PATTERN))
        foreign = [path for path in paths if not _is_dumped(path)]
    except OSError as error:
        message = f"Cannot dump to {folder}: {error.strerror}. Give --dump-ir a folder that you can write."
        raise OptionError(message, field="dump_ir") from error
    if foreign:
        message = f"{foreign[0]} is named like a dump's file, but is not one. Give --dump-ir another folder."
        raise OptionError(message, field="dump_ir")
    return paths


def _is_dumped(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(HEADER)) == HEADER
