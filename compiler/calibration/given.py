"""A user's calibration text: plain, or chats and documents as JSON."""

import json
from pathlib import Path
from typing import Any

from precast.compiler.text_file import cut_text, embeddable
from precast.runtime.errors import OptionError
from precast.runtime.prompt_file import JSON_SUFFIXES
from precast.runtime.text.tokenizer import Tokenizer, is_conversation

FIELD = "calibration_text"
FEWEST_TOKENS = 256


def tokenize_given(path: Path, text: str, tokenizer: Tokenizer, length: int, vocabulary: int) -> list[list[int]]:
    """The file's `text` as sequences of up to `length` tokens. Each chat or document starts a new one."""
    is_json = path.suffix.lower() in JSON_SUFFIXES or text.lstrip()[:80].replace(" ", "").startswith(('{"', '[{"'))
    sequences = []
    for where, record in _records(path, text) if is_json else [(str(path), text)]:
        if isinstance(record, dict):
            record = next((record[key] for key in ("messages", "text", "prompt") if key in record), None)
        if isinstance(record, str):
            sequences += cut_text(record, tokenizer, length, vocabulary)
        elif is_conversation(record):
            tokens = embeddable(_encode_chat(where, record, tokenizer), vocabulary)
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


def _records(path: Path, text: str) -> list[tuple[str, Any]]:
    """Of one JSON document, or else of JSON Lines, each with its place for errors."""
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        lines = [(f"{path}, line {i},", line) for i, line in enumerate(text.split("\n"), 1) if line.strip()]
        return [(where, _parse(where, line)) for where, line in lines]
    is_list = isinstance(whole, list) and not (is_conversation(whole) and "role" in whole[0])
    return [(f"{path}, item {i},", record) for i, record in enumerate(whole if is_list else [whole], 1)]


def _parse(where: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise OptionError(f"{where} is not valid JSON. Write one object a line, or plain text.", field=FIELD) from None


def _encode_chat(where: str, messages: Any, tokenizer: Tokenizer) -> list[int]:
    if not tokenizer.has_chat_template:
        raise OptionError(f"{where} is a chat, and the model has no chat template. Give plain text.", field=FIELD)
    try:
        return tokenizer.encode_chat(messages, add_generation_prompt=False)
    except OptionError as error:
        raise OptionError(f"{where} is not a usable chat: {error}", field=FIELD) from error
