"""Read one call's arguments as they stream, and give them out as JSON text."""

import ast
import json
import re
from collections.abc import Collection
from typing import Protocol

from precast.runtime.chat.conversation import Tool
from precast.runtime.chat.format import PYTHON, CallFormat, Notation, Tags
from precast.runtime.chat.nulls import NullFilter, containers, drops_null, may_spell_null
from precast.runtime.chat.schema import Schema, type_of
from precast.runtime.chat.spelling import escape, pattern, squeeze
from precast.runtime.text.stream import unfinished_marker

_SIGNS = {"(": "{", ")": "}", "=": ": ", ":": ": ", ",": ", "}
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Reader(Protocol):
    """Reads from the first character of the arguments until it is `done`."""

    done: bool

    def read(self, text: str) -> tuple[str, str]:
        """Return the JSON that this text releases, and the rest of the text, to be given again with what follows."""


def reader_for(format: CallFormat, tool: Tool) -> Reader:
    """Return a reader for one call of `tool`."""
    schema = Schema.of_tool(tool)
    reader: Reader
    if format.tags:
        reader = _TagReader(format.tags, schema)
    else:
        reader = _JsonReader() if format.notation.kind == "json" else _LiteralReader(format.notation)
    return reader if tool.strict else _FilteredReader(reader, NullFilter(schema))


class _FilteredReader:
    """Leaves out of another reader's JSON the nulls that stand for no value."""

    def __init__(self, reader: Reader, nulls: NullFilter) -> None:
        self.done = False
        self._reader, self._nulls = reader, nulls

    def read(self, text: str) -> tuple[str, str]:
        written, rest = self._reader.read(text)
        self.done = self._reader.done
        return self._nulls.push(written, last=self.done), rest


class _JsonReader:
    """Passes JSON through until its braces close."""

    def __init__(self) -> None:
        self.done = self._in_string = self._escaped = False
        self._depth = 0

    def read(self, text: str) -> tuple[str, str]:
        text = text if self._depth else text.lstrip()
        for place, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    self.done = True
                    return text[: place + 1], text[place + 1 :]
        return text, ""


class _LiteralReader:
    """Translates Python literals, or values with marked strings, a whole string, word or sign at a time."""

    def __init__(self, notation: Notation) -> None:
        self.done = False
        self._depth = 0
        self._quote = notation.quote
        quote = escape(notation.quote)
        string = rf"{quote}.*?{quote}" if quote else _STRING
        word = r"[\w$@.+-]++(?=(?P<key>[:=])|.)"
        self._next = re.compile(rf"\s*(?:(?P<string>{string})|(?P<word>{word})|(?P<sign>[][{{}}(),:=]))", re.DOTALL)

    def read(self, text: str) -> tuple[str, str]:
        written, place = [], 0
        while not self.done and (found := self._next.match(text, place)):
            place = found.end()
            if string := found["string"]:
                written.append(_quoted(self._unquote(string)))
            elif word := found["word"]:
                written.append(_quoted(word) if found["key"] else _CONSTANTS.get(word, word))
            else:
                written.append(_SIGNS.get(found["sign"], found["sign"]))
                self._depth += (found["sign"] in "([{") - (found["sign"] in ")]}")
                self.done = self._depth == 0
        return "".join(written), text[place:]

    def _unquote(self, string: str) -> str:
        if self._quote:
            return string[len(self._quote) : -len(self._quote)]
        try:
            return str(ast.literal_eval(string.replace("\n", "\\n")))
        except (SyntaxError, ValueError):
            return string[1:-1]


class _TagReader:
    """Reads tagged parameters. A value that can only be a string streams, and any other waits for its end."""

    def __init__(self, tags: Tags, schema: Schema) -> None:
        self.done = False
        self._tags, self._schema = tags, schema
        opens = "|".join(map(value_open, [tags.string_open, *tags.other_opens]))
        self._key = re.compile(rf"\s*{pattern(tags.key_open)}(.+?)({opens})", re.DOTALL)
        close = escape(tags.close)
        self._literal = re.compile(rf"""((?:{_STRING}|(?!{close})[^'"])*+){close}""", re.DOTALL)
        self._types: Collection[str] | None = None  # of the value being read
        self._before_key = "{"

    def read(self, text: str) -> tuple[str, str]:
        written = ""
        while not self.done:
            more, rest = self._read_key(text) if self._types is None else self._read_value(text, self._types)
            written += more
            if rest == text:
                break
            text = rest
        return written, text

    def _read_key(self, text: str) -> tuple[str, str]:
        tags = self._tags
        if not (found := self._key.match(text)):
            self.done = not squeeze(tags.key_open).startswith(squeeze(text)[: len(squeeze(tags.key_open))])
            return ("{}" if self._before_key == "{" else "}") if self.done else "", text
        if not tags.marks_strings:
            self._types = self._types_of(found[1])
        else:
            self._types = {"string"} if re.fullmatch(value_open(tags.string_open), found[2]) else set()
        written = f"{self._before_key}{_quoted(found[1])}: " + ('"' if self._types == {"string"} else "")
        self._before_key = ", "
        return written, text[found.end() :]

    def _types_of(self, key: str) -> set[str]:
        schema = self._schema
        root = containers(schema.branches(schema.root)).get("object", {})
        may_be_null = drops_null(schema, root, key) and not may_spell_null(schema, root["properties"][key])
        return schema.types_of_property(key) | ({"null"} if may_be_null else set())

    def _read_value(self, text: str, types: Collection[str]) -> tuple[str, str]:
        padding, close, wrapper = self._tags.padding, self._tags.close, self._tags.wrapper
        value, closed, rest = text.partition(close)
        if closed and "string" not in types:  # a string inside a list or an object may spell `close`
            if not (found := self._literal.match(text)):
                return "", text
            value, rest = found[1], text[found.end() :]
        if closed:
            self._types = None
            value = value.removesuffix(padding)
            if wrapper and value.startswith(wrapper[0]) and value.endswith(wrapper[1]):
                value = value.removeprefix(wrapper[0]).removesuffix(wrapper[1])
            return _quoted(value)[1:] if types == {"string"} else _typed(value, types), rest
        if types != {"string"} or wrapper:
            return "", text
        safe = len(text) - unfinished_marker(text, [padding + close, close])
        return _quoted(text[:safe])[1:-1], text[safe:]


def value_open(text: str) -> str:
    """Return a regex for the text before a tagged value. Its last whitespace is exact, as a value may have its own."""
    return pattern(text) + escape(text[len(text.rstrip()) :])


def _typed(text: str, types: Collection[str]) -> str:
    """Return JSON for an unquoted value: a string, unless it reads as another of `types`."""
    translated, rest = _LiteralReader(PYTHON).read(f"[{text}]")
    for candidate in (text, "" if rest else translated[1:-1]):
        try:
            value = json.loads(candidate, parse_constant=int)  # NaN and Infinity are not JSON
        except (ValueError, RecursionError):
            continue
        kind = type_of(value)
        if kind != "string" and ("string" not in types or kind in types or (kind == "integer" and "number" in types)):
            return candidate.strip()
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
