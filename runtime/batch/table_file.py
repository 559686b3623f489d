"""Read the rows of a CSV or TSV file, as spreadsheets save it."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from precast.runtime.batch.entries import NOT_TEXT, Entry, fold_name
from precast.runtime.errors import OptionError
from precast.runtime.text.encoding import UNDECODABLE

if TYPE_CHECKING:
    from _csv import Reader

SUFFIXES = (".csv", ".tsv", ".tab")
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 20  # above the header

_NO_DELIMITER = "\x1f"  # for a table of one column, where a comma or a semicolon is text
_DECLARED_DELIMITER = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n', re.IGNORECASE)
_COLUMN_NAME = re.compile(r"\s*([\w.#()/%-]+:?( [\w.#()/%-]+){0,3})?\s*")


@dataclass(frozen=True)
class Header:
    """The row that names a table's columns."""

    cells: list[str]
    delimiter: str
    line: int


def find_header(name: str, text: str, columns: Collection[str]) -> Header | None:
    """Find the widest of the first rows that names one of `columns`. Its delimiter is the table's.

    A file that is not named as a table may be prose, so there the row must consist of names.
    """
    declared = _DECLARED_DELIMITER.match(text)
    is_table = bool(declared) or name.lower().endswith(SUFFIXES)
    delimiters = declared[1] if declared else DELIMITERS
    found = [header for delimiter in delimiters for header in _headers(text, delimiter, columns, is_table)]
    return max(found, key=lambda header: (_width(header.cells), len(header.cells), -header.line), default=None)


def table_entries(name: str, text: str, header: Header, field: str) -> Iterator[Entry]:
    """Yield each row below the header that is not empty, as its cells by column name."""
    names = [cell.strip() for cell in header.cells]
    if UNDECODABLE in "".join(names):
        raise OptionError(f"{name}, line {header.line}, {NOT_TEXT}", field=field)
    keys = [fold_name(column) for column in names]
    if twice := next((column for column, key in zip(names, keys, strict=True) if key and keys.count(key) > 1), None):
        raise OptionError(f"{name} has two columns named '{twice}'. Rename one.", field=field)
    width = max(index for index, column in enumerate(names, 1) if column)
    padded = any(cell != cell.strip() for cell in header.cells)  # typed by hand, with spaces around the delimiters
    reader = _reader(text, header.delimiter if len(names) > 1 else _NO_DELIMITER, padded=padded)
    end = 0
    while True:
        line = end + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            if line > header.line:
                raise OptionError(
                    f"{name}, line {line}, has a quotation mark that does not close its cell. "
                    'Put the whole cell in quotes, and write each " inside it as "".',
                    field=field,
                ) from None
            cells = []
        if cells is None:
            return
        end = reader.line_num
        if line <= header.line or not _width(cells) or [fold_name(cell) for cell in cells] == keys:
            continue
        if any(UNDECODABLE in cell or "\0" in cell for cell in cells):
            yield Entry(line, problem=NOT_TEXT)
        elif _width(cells[width:]):
            yield Entry(line, problem=f"has more cells than the header. Quote each that holds {header.delimiter!r}.")
        else:
            row = zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)
            yield Entry(line, {column: cell.strip() if padded else cell for column, cell in row if column})


def _headers(text: str, delimiter: str, columns: Collection[str], is_table: bool) -> Iterator[Header]:
    reader = _reader(text[: 1 << 16], delimiter, strict=False)
    above = 0  # the width of the row above: a title is narrower than the header, and a row of data is not
    line = 1
    for cells in itertools.islice(reader, MAX_TITLE_ROWS + 1):
        names = [cell.strip().strip('"') for cell in cells]
        if any(fold_name(cell) in columns for cell in names) and above < max(_width(cells), 2):
            alone_in_text = _width(cells) == 1 and line > 1
            if is_table or (all(map(_COLUMN_NAME.fullmatch, names)) and not alone_in_text):
                yield Header([cell.replace('"', "") for cell in cells], delimiter, line)
        above = _width(cells)
        line = reader.line_num + 1


def _reader(text: str, delimiter: str, *, padded: bool = False, strict: bool = True) -> "Reader":
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text.removesuffix("\x1a"))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=strict)


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
