"""Turn the bytes of a user's file into text."""

import codecs
import os
from pathlib import Path

import webencodings

from precast.runtime.errors import OptionError

UNDECODABLE = "\udcff"
"""Stands for bytes that are not text, so that an error can name their line. No valid file decodes to a surrogate."""

codecs.register_error("precast.mark", lambda error: (UNDECODABLE, error.end))


def decode_text(content: bytes) -> str:
    """Decode UTF-8, or what a byte-order mark names, and end every line with a line feed."""
    text, _ = webencodings.decode(content, "utf-8", errors="precast.mark")
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def require_text(text: str, name: str, field: str) -> str:
    """Return what `decode_text` gave, unless some of the file was not text."""
    if "\0" in text:
        raise OptionError(f"{name} is binary, or UTF-16 with no byte-order mark. Save it as UTF-8 text.", field=field)
    if UNDECODABLE in text:
        line = text.count("\n", 0, text.index(UNDECODABLE)) + 1
        raise OptionError(f"{name} is not UTF-8 (line {line:,}). Save it as UTF-8.", field=field)
    return text


def read_text_file(path: str | os.PathLike[str], field: str) -> str:
    """Return the whole text of a user's file. Errors blame the option `field`."""
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}. Check the path.", field=field) from None
    return require_text(decode_text(content), str(path), field)
