"""Let a model write null for an optional key that cannot be null, and leave that key out of its call.

A model often writes the key before it finds that it has no value. Refused a null, it would have to make one up.
The grammar allows the null wherever `NullFilter` is sure to drop it, so both ask the functions here.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from precast.runtime.chat.schema import Json, Schema, item_schemas, listed_values, types_of

_OPAQUE = {"allOf", "oneOf", "$ref", "enum", "const", "patternProperties"}
_SPELLINGS = ("null", "None")
_IN_STRING = re.compile(r'(?:[^"\\]|\\.)*+(?P<end>")?', re.DOTALL)
_MEMBER = re.compile(
    r'[\s,]*(?P<member>(?P<key>"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+")\s*:\s*)'
    r"(?:(?P<null>null)|(?=[^\sn]))"
)
_NO_MEMBER = re.compile(r"\s*}")


def containers(branches: list[Json]) -> dict[str, Json]:
    """Return the branch for "object" and that for "array", or neither if an opening bracket does not settle it."""
    found: dict[str, Json] = {}
    for branch in branches:
        for kind in types_of(branch) & {"object", "array"}:
            if kind in found or branch.get("type") != kind or branch.keys() & _OPAQUE:
                return {}
            found[kind] = branch
    return found


def drops_null(schema: Schema, node: Json, key: str) -> bool:
    """Return whether null stands for leaving `key` out of the object `node`."""
    if schema.strict or key not in node.get("properties", ()) or key in node.get("required", ()):
        return False
    return not any("null" in types_of(branch) for branch in schema.branches(node["properties"][key]))


def may_spell_null(schema: Schema, node: Any) -> bool:
    """Return whether `node` allows a string that, written without quotes, looks like null."""
    return any(_allows(branch, text) for branch in schema.branches(node) for text in _SPELLINGS)


def _allows(branch: Json, text: str) -> bool:
    if (values := listed_values(branch)) is not None:
        return text in values
    if "string" not in types_of(branch) or branch.get("format") not in (None, "hostname"):
        return False
    try:
        matches = bool(re.search(branch.get("pattern", ""), text))
    except (re.error, OverflowError, RecursionError):  # llguidance's syntax is not quite Python's
        matches = True
    return matches and bool(branch.get("minLength", 0) <= len(text) <= branch.get("maxLength", len(text)))


@dataclass
class _Container:
    kind: str
    node: Json
    count: int = 0  # of members given out, or of items finished


class NullFilter:
    """Passes a call's JSON through. It holds back each key, with its comma, until the value is known to stay."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._open: list[_Container] = []
        self._next: Any = schema.root  # the schema of the value that comes next
        self._held = ""
        self._in_string = self._before_key = False

    def push(self, text: str, *, last: bool) -> str:
        """Return the JSON that this text releases."""
        text, place, written = self._held + text, 0, []
        while place < len(text):
            if self._in_string:
                found = _IN_STRING.match(text, place)
                assert found
                if not found[0]:  # half of an escape
                    break
                self._in_string, place = not found["end"], found.end()
                written.append(found[0])
            elif self._before_key and not _NO_MEMBER.match(text, place):
                if not (found := _MEMBER.match(text, place)):
                    break
                written.append(self._member(found))
                place = found.end()
            elif text[place] == "," and self._open and self._open[-1].kind == "object":
                self._before_key = True
            else:
                self._follow(text[place])
                written.append(text[place])
                place += 1
        self._held = "" if last else text[place:]
        return "".join(written) + (text[place:] if last else "")

    def _member(self, found: re.Match[str]) -> str:
        inside, key = self._open[-1], json.loads(found["key"])
        self._before_key = False
        if found["null"] and drops_null(self._schema, inside.node, key):
            return ""
        self._next = inside.node.get("properties", {}).get(key, inside.node.get("additionalProperties", True))
        inside.count += 1
        return found[0] if inside.count > 1 else found["member"] + (found["null"] or "")

    def _follow(self, character: str) -> None:
        self._in_string, self._before_key = character == '"', character == "{"
        if character in "{[":
            kind = "object" if character == "{" else "array"
            self._open.append(_Container(kind, containers(self._schema.branches(self._next)).get(kind, {})))
        elif character in "}]":
            del self._open[-1:]
        if character in "[," and self._open:
            array = self._open[-1]
            array.count += character == ","
            first, others = item_schemas(array.node)
            self._next = first[array.count] if array.count < len(first) else others
