"""Read the entries of JSON Lines, of a JSON array, or of objects that are each spread over several lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from precast.runtime.batch.entries import NOT_TEXT, Entry
from precast.runtime.errors import OptionError
from precast.runtime.text.encoding import UNDECODABLE

SUFFIXES = (".jsonl", ".ndjson", ".json")

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes NaN for a missing value
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[ *\n\s*"')
_SEPARATORS = re.compile(r"[\s,]*")


def is_json(name: str, text: str) -> bool:
    """Return whether the file is named as JSON, or starts as an object or an array of entries does."""
    return name.lower().endswith(SUFFIXES) or bool(_JSON_START.match(text))


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, without the marks that joining files on Windows leaves."""
    for number, line in enumerate(text.removesuffix("\x1a").split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():
            yield number, line


def json_entries(name: str, text: str, field: str) -> Iterator[Entry]:
    """Yield each entry. A syntax error in JSON Lines spoils one entry; elsewhere it raises, as no boundary is known."""
    first, _, rest = text.strip().partition("\n")
    alone = _read_line(1, first)
    if first.startswith("[") and (alone.problem or not rest):
        yield from _read_items(name, text, field, array=True)
    elif alone.problem and (first.strip() == "{" or not _read_line(1, text).problem):
        yield from _read_items(name, text, field, array=False)
    else:
        yield from (_read_line(number, line) for number, line in numbered_lines(text))


def _read_line(number: int, line: str) -> Entry:
    if UNDECODABLE in line or "\0" in line:
        return Entry(number, problem=NOT_TEXT)
    try:
        return Entry(number, _DECODER.decode(line))
    except (ValueError, RecursionError) as error:
        return Entry(number, problem=f"is not valid JSON ({_reason(error)}). Correct it.")


def _read_items(name: str, text: str, field: str, *, array: bool) -> Iterator[Entry]:
    values = _values(name, text, text.index("[") + 1 if array else 0, "]" if array else "", field)
    for number, (value, start, end) in enumerate(values, 1):
        if array and number == 1 and isinstance(value, dict) and {"role", "content"} <= value.keys():
            value, end = [value, *(message for message, _, _ in values)], len(text)  # the array is one conversation
        yield Entry(number, value, NOT_TEXT if UNDECODABLE in text[start:end] else None, unit="item")


def _values(name: str, text: str, position: int, closing: str, field: str) -> Iterator[tuple[Any, int, int]]:
    """Yield each value with its span, from `position` until only `closing` is left."""
    end = len(text.rstrip().removesuffix("\x1a").rstrip())
    while True:
        gap = _SEPARATORS.match(text, position, end)
        start = gap.end() if gap else end
        if start + len(closing) == end and text.startswith(closing, start):
            return
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, getattr(error, "pos", start)) + 1
            raise OptionError(
                f"{name}, line {line}, is not valid JSON ({_reason(error)}). Correct it.", field=field
            ) from None
        yield value, start, position


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
