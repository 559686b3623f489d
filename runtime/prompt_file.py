"""Read a file of prompts: one a line, as plain text or as JSON."""

import dataclasses
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from precast.runtime.errors import OptionError
from precast.runtime.params import SamplingParams
from precast.runtime.text.encoding import text_encoding

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SAMPLING_FIELDS = {option.name for option in dataclasses.fields(SamplingParams)}


@dataclass(frozen=True)
class Job:
    """One line. A bad one has an `error`, and spoils no other."""

    line: int
    prompt: Any = None  # text, token ids or messages
    overrides: dict[str, Any] = field(default_factory=dict)
    id: Any = None
    error: str | None = None


def read_jobs(name: str) -> list[Job]:
    """The lines of a file that are not blank. `-` is standard input."""
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise OptionError(f"Cannot read {name}: {error.strerror}. Check the path.", field="input") from error
    text = _decode(content).replace("\r\n", "\n").replace("\r", "\n")
    stripped = (line.strip().lstrip("\ufeff") for line in text.split("\n"))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    if not lines:
        raise OptionError(f"{name} holds no prompts. Put one on each line.", field="input")
    if len(lines) > 1 and lines[0][1] in ("[", "{", "[{"):
        raise OptionError(f"{name} is JSON spread over lines. Write JSON Lines: one object a line.", field="input")
    is_json = name.lower().endswith(JSON_SUFFIXES) or lines[0][1].replace(" ", "").startswith('{"')
    return [_job(number, line, is_json) for number, line in lines]


def _decode(content: bytes) -> str:
    encoding = text_encoding(content)
    return content.decode(encoding, "replace" if encoding == "utf-16" else "surrogateescape")


def _job(number: int, line: str, is_json: bool) -> Job:
    if any(character == "\0" or "\udc80" <= character <= "\udcff" for character in line):
        return Job(number, error="This line is not UTF-8 text. Save the file as UTF-8.")
    if not is_json:
        return Job(number, line)
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Job(number, error=f"This line is not valid JSON ({getattr(error, 'msg', 'too deep')}). Correct it.")
    if isinstance(fields, str):
        return Job(number, fields)
    if not isinstance(fields, dict):
        return Job(number, error='This line should be an object, such as {"prompt": "Hello"}.')
    identifier = fields.pop("id", None)
    prompts = [prompt for key in ("prompt", "messages") if (prompt := fields.pop(key, None)) is not None]
    if unknown := sorted(set(fields) - SAMPLING_FIELDS):
        return Job(number, id=identifier, error=f"Unknown field '{unknown[0]}'. Use prompt, messages, id or an option.")
    if len(prompts) != 1:
        return Job(number, id=identifier, error="Give either prompt or messages.")
    if isinstance(bias := fields.get("logit_bias"), dict):
        fields["logit_bias"] = {int(token) if token.isdecimal() else token: value for token, value in bias.items()}
    return Job(number, prompts[0], {key: value for key, value in fields.items() if value is not None}, identifier)
