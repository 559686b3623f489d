"""A user's calibration text: plain, or chats and documents as JSON or in a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from precast.compiler.source.text_file import MOST_BYTES, cut_text, embeddable
from precast.runtime.batch import table_file
from precast.runtime.batch.entries import fold_name
from precast.runtime.batch.fields import read_cell
from precast.runtime.batch.json_file import is_json, json_entries
from precast.runtime.errors import OptionError
from precast.runtime.text.tokenizer import Tokenizer, is_conversation

FIELD = "calibration_text"
FEWEST_TOKENS = 256
KEYS = ("messages", "text", "prompt")


def tokenize_given(
    path: Path, text: str, tokenizer: Tokenizer, length: int, vocab_size: int, *, whole: bool = False
) -> list[list[int]]:
    """Return the file's `text` as sequences of up to `length` tokens. Each chat or document starts a new one."""
    sequences = []
    for where, record in _records(path, text):
        if isinstance(record, str):
            sequences += cut_text(record, tokenizer, length, vocab_size, whole=whole)
        elif is_conversation(record):
            tokens = embeddable(_encode_chat(where, record, tokenizer), vocab_size)
            sequences += [tokens[i : i + length] for i in range(0, len(tokens), length)]
        else:
            raise OptionError(f'{where} has no "messages", "text" or "prompt". Give one of them.', field=FIELD)
    if (count := sum(map(len, sequences))) < FEWEST_TOKENS:
        raise OptionError(
            f"{path} is too short to calibrate on: it has {count} tokens, and {FEWEST_TOKENS} are needed. "
            "Add text, or use --calibrate alone.",
            field=FIELD,
        )
    return sequences


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each chat or document, or None for an entry that has neither, with its place for errors."""
    name = str(path)
    header = table_file.find_header(name, text, KEYS) if name.lower().endswith(table_file.SUFFIXES) else None
    if not header and not is_json(name, text):
        yield name, text
        return
    entries = []
    try:
        for entry in table_file.table_entries(name, text, header, FIELD) if header else json_entries(name, text, FIELD):
            entries.append(entry)
    except OptionError:
        if not entries or path.stat().st_size <= MOST_BYTES:  # a longer file was cut, in the middle of an entry
            raise
    for entry in entries:
        where, record = f"{path}, {entry.unit} {entry.number},", entry.value
        if entry.problem:
            raise OptionError(f"{where} {entry.problem}", field=FIELD)
        if isinstance(record, dict):
            fields = {fold_name(key): value for key, value in record.items()}
            if header:
                fields["messages"] = read_cell("messages", fields.get("messages", ""))
            present = [fields[key] for key in KEYS if fields.get(key) is not None]
            record = next(filter(None, present), "") if present else None
        yield where, record


def _encode_chat(where: str, messages: Any, tokenizer: Tokenizer) -> list[int]:
    if not tokenizer.has_chat_template:
        raise OptionError(f"{where} is a chat, and the model has no chat template. Give plain text.", field=FIELD)
    try:
        return tokenizer.encode_chat(messages, add_generation_prompt=False)
    except OptionError as error:
        raise OptionError(f"{where} is not a usable chat: {error}", field=FIELD) from error
