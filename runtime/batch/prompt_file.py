"""Read a file of prompts: plain text, JSON Lines, JSON, CSV or TSV."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from precast.runtime.api.body import nests_too_deeply
from precast.runtime.api.limits import MAX_DEPTH
from precast.runtime.batch import table_file
from precast.runtime.batch.entries import NOT_TEXT, Entry
from precast.runtime.batch.fields import PROMPTS, is_unread_list, known_name, read_cell
from precast.runtime.batch.json_file import is_json, json_entries, numbered_lines
from precast.runtime.batch.requests import ServerRequest, find_request
from precast.runtime.errors import OptionError
from precast.runtime.text.encoding import UNDECODABLE, decode_text, require_text
from precast.runtime.text.tokenizer import is_conversation

FIELD = "input"
HALF_A_PAIR = "holds half of a surrogate pair, such as \\ud800, which is not a character. Remove it."


@dataclass(frozen=True)
class Job:
    """One entry of a prompt file. A bad one has an `error`, and spoils no other."""

    line: int
    prompt: Any = None  # text, token ids or messages
    overrides: dict[str, Any] = field(default_factory=dict)
    carried: dict[str, Any] = field(default_factory=dict)  # the id and the user's own fields, for the record
    error: str | None = None
    request: ServerRequest | None = None  # in place of the prompt and the overrides


def read_jobs(name: str) -> list[Job]:
    """Return a job for each entry of a file that is not blank. `-` is standard input."""
    if not (jobs := _parse("Standard input" if name == "-" else name, read_input(name))):
        raise OptionError(f"{name} holds no prompts. Put one on each line.", field=FIELD)
    return jobs


def read_input(name: str) -> str:
    """Return what `decode_text` makes of a file, or of standard input for `-`."""
    try:
        return decode_text(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes())
    except OSError as error:
        raise OptionError(f"Cannot read {name}: {error.strerror}. Check the path.", field=FIELD) from error


def _parse(name: str, text: str) -> list[Job]:
    if "\0" in (first := text.lstrip().partition("\n")[0]):
        require_text(first, name, FIELD)
    named_table = name.lower().endswith(table_file.SUFFIXES)
    may_be_table = named_table or not is_json(name, text)
    if may_be_table and (header := table_file.find_header(name, text, PROMPTS)):
        return [_job(entry, cells=True) for entry in table_file.table_entries(name, text, header, FIELD)]
    if is_json(name, text):
        return [_job(entry) for entry in json_entries(name, text, FIELD)]
    if named_table and first:
        raise OptionError(
            f"{name} has no column named prompt or messages; it starts {first[:80]!r}. "
            "Name the column in a header row, or rename the file to .txt if each line is a prompt.",
            field=FIELD,
        )
    return [
        _job(Entry(number, line, NOT_TEXT if UNDECODABLE in line or "\0" in line else None))
        for number, line in numbered_lines(text)
    ]


def _job(entry: Entry, *, cells: bool = False) -> Job:
    if entry.problem:
        return Job(entry.number, error=f"This {entry.unit} {entry.problem}")
    given = entry.value
    if nests_too_deeply(given):
        return Job(entry.number, error=f"This {entry.unit} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(given, str) or is_conversation(given):
        given = {"prompt": given}
    if not isinstance(given, dict):
        return Job(entry.number, error=f'This {entry.unit} should be an object, such as {{"prompt": "Hello"}}.')
    if not cells and (request := find_request(given)):
        kept = given.keys() - {"method", "url", "body"} if request.is_batch_format else {"id"}
        error = None if _is_unicode(request.body) else f"The request {HALF_A_PAIR}"
        return Job(entry.number, carried={x: given[x] for x in given if x in kept}, error=error, request=request)
    known, own, errors = _sort_fields(given, cells=cells)
    carried = {"id": known.pop("id"), **own} if "id" in known else own
    prompts = [known.pop(name) for name in PROMPTS if name in known]
    if len(prompts) != 1:
        others = f" This {entry.unit} has {', '.join(map(repr, own))}." if own and not prompts else ""
        errors.append(f"Give either prompt or messages.{others}")
    errors += [
        f"{name} {HALF_A_PAIR}" for name, value in (("The prompt", prompts), *known.items()) if not _is_unicode(value)
    ]
    if errors:
        return Job(entry.number, carried=carried, error=errors[0])
    if isinstance(bias := known.get("logit_bias"), dict):
        known["logit_bias"] = {_token_id(token): value for token, value in bias.items()}
    return Job(entry.number, prompts[0], known, carried)


def _sort_fields(given: dict[str, Any], *, cells: bool) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Return the fields that we know and that have a value, the user's own fields, and what is wrong."""
    known: dict[str, Any] = {}
    own: dict[str, Any] = {}
    errors = []
    for key, value in given.items():
        try:
            name = known_name(key)
        except OptionError as error:
            errors.append(str(error))
            continue
        if name is None:
            own[key] = value
        elif name in known:
            errors.append(f"{name} is given twice. Remove '{key}'.")
        elif (value := read_cell(name, value) if cells else value) is not None:
            known[name] = value
            if is_unread_list(name, value):
                errors.append(f"{name} is text that looks like a list. Write it as a JSON list, with double quotes.")
    return known, own, errors


def _is_unicode(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return False
    return True


def _token_id(key: str) -> int | str:
    return int(key) if key.isdecimal() and len(key) < 20 else key
