"""Read a file of texts to embed: one on each line, or as JSON Lines, JSON, CSV or TSV with a field named text."""

from dataclasses import dataclass, field
from typing import Any

from precast.runtime.batch import table_file
from precast.runtime.batch.entries import Entry, fold_name
from precast.runtime.batch.json_file import is_json, json_entries, numbered_lines
from precast.runtime.batch.prompt_file import FIELD, read_input
from precast.runtime.errors import OptionError
from precast.runtime.text.encoding import require_text

KEYS = ("text", "input", "prompt")


@dataclass(frozen=True)
class ListedText:
    """One text of a file, and the other fields of its entry."""

    line: int
    place: str  # for errors
    text: str
    carried: dict[str, Any] = field(default_factory=dict)


def read_texts(name: str) -> list[ListedText]:
    """Return the texts of a file, or raise at the first entry that has none. `-` is standard input."""
    content = read_input(name)
    name = "Standard input" if name == "-" else name
    require_text(content, name, FIELD)
    if name.lower().endswith(table_file.SUFFIXES):
        if not (header := table_file.find_header(name, content, KEYS)):
            raise OptionError(f"{name} has no column named text. Name one so in a header row.", field=FIELD)
        entries = table_file.table_entries(name, content, header, FIELD)
    elif is_json(name, content):
        entries = json_entries(name, content, FIELD)
    else:
        entries = (Entry(number, line) for number, line in numbered_lines(content))
    if not (texts := [_text_of(entry, f"{name}, {entry.unit} {entry.number},") for entry in entries]):
        raise OptionError(f"{name} holds no texts. Put one on each line.", field=FIELD)
    return texts


def _text_of(entry: Entry, place: str) -> ListedText:
    if entry.problem:
        raise OptionError(f"{place} {entry.problem}", field=FIELD)
    fields = dict(entry.value) if isinstance(entry.value, dict) else {KEYS[0]: entry.value}
    key = next((key for wanted in KEYS for key in fields if fold_name(key) == wanted), KEYS[0])
    if not isinstance(text := fields.pop(key, None), str):
        raise OptionError(f'{place} has no text. Give it one, as in {{"text": "Hello"}}.', field=FIELD)
    return ListedText(entry.number, place, text, fields)
