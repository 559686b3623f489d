"""The fixed text of a reply format: how it splits into markers and words, and the regex that matches it.

The grammar and the parser use the same regex, so it keeps to what Rust's and Python's syntaxes share.
"""

import itertools
import re

NAME = "\ue000"  # stands for a tool's name
ID = "\ue001"  # stands for a call's id or number, which the model makes up
MARKER = re.compile(rf"<[^<>\s{NAME}{ID}]+>|\[/?[A-Z][A-Z_ ]+\]")
SPACE = r"[ \t\n]{0,8}"
"""Whitespace is bounded, or a model that likes it would never finish."""

_LEXEME = re.compile(rf"{MARKER.pattern}|\s+|\w+|.", re.DOTALL)


def lexemes(text: str) -> list[str]:
    """Split text into markers, words, runs of whitespace and single signs."""
    return _LEXEME.findall(text)


def common_start(*texts: str) -> str:
    """Return the whole lexemes that all of `texts` begin with."""
    columns = zip(*map(lexemes, texts), strict=False)
    return "".join(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def squeeze(text: str) -> str:
    """Return text without its whitespace."""
    return "".join(text.split())


def escape(text: str) -> str:
    """Return a regex for exactly this text, which can stand between Lark's slashes."""
    return re.sub(r"[\x00-\x1f\x7f!-/:-@\[-^`{-~]", lambda sign: rf"\x{ord(sign[0]):02x}", text)


def pattern(text: str, name: str = "", *, after: str = "") -> str:
    """Return a regex for `text`, with the regex `name` for NAME, that leaves out the part `after` already matched.

    Models are loose with whitespace, so it is optional where the template has it, and allowed after any marker.
    """
    parts = lexemes(text.strip())
    written = []
    for index in range(len(lexemes(after)), len(parts)):
        part = parts[index]
        if part.isspace():
            between_words = parts[index - 1][-1].isalnum() and parts[index + 1][0].isalnum()
            written.append(escape(part) if between_words else rf"[ \t\n]{{0,{len(part) + 1}}}")
            continue
        if index and MARKER.fullmatch(parts[index - 1]):
            written.append(r"[ \n]?")
        written.append({NAME: name, ID: "[A-Za-z0-9_-]{1,40}"}.get(part) or escape(part))
    return "".join(written)


def trigger(opening: str, ending: str) -> str:
    """Return the start of `opening` that tells a call from prose, and from the `ending` of a reply that has none."""
    fixed = re.split(f"[{NAME}{ID}]", opening)[0].strip()
    starts = (fixed[: marker.end()] for marker in MARKER.finditer(fixed))
    return next((start for start in starts if not ending.lstrip().startswith(start)), fixed)
