"""JSON Schemas as clients really send them, reduced to the keywords that say what a value may be."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from precast.runtime.chat.conversation import Tool
from precast.runtime.errors import OptionError
from precast.runtime.text.grammar_limits import check_schema_size

Json = dict[str, Any]

MAX_DEPTH = 64  # of references and of anyOf
MAX_BRANCHES = 1000  # of one value
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_ALIASES = {"str": "string", "int": "integer", "float": "number", "double": "number", "bool": "boolean"}
_ALIASES |= {"list": "array", "tuple": "array", "dict": "object"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_HOLD_ONE = {"items", "additionalProperties", "additionalItems", "propertyNames", "not", "if", "then", "else"}
_HOLD_ONE |= {"contains", "unevaluatedItems", "unevaluatedProperties"}
_HOLD_LIST = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_HOLD_MAP = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_RULES = {"type", "enum", "const", "$ref", "required", "pattern", "format", "multipleOf", "uniqueItems"}
_RULES |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "dependentRequired", "dependencies"}
_RULES |= {bound + what for bound in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_KEYWORDS = _RULES | _HOLD_ONE | _HOLD_LIST | _HOLD_MAP


@dataclass(frozen=True)
class Schema:
    """A tidied schema, and the request's field that errors are blamed on."""

    root: Json
    strict: bool
    field: str

    @classmethod
    def read(cls, schema: Mapping[str, Any], *, strict: bool, field: str) -> "Schema":
        """Tidy a schema. Unless `strict`, keywords that are malformed are skipped."""
        check_schema_size(schema, field)
        return cls(cls({}, strict, field)._tidy(schema), strict, field)

    @classmethod
    def of_tool(cls, tool: Tool) -> "Schema":
        """Return the schema of a tool's arguments. A tool that lists no parameters takes none."""
        given = dict(tool.parameters or {"properties": {}})
        if "properties" in given and not given["properties"] and not given.get("required"):
            given.setdefault("additionalProperties", False)
        return cls.read({**given, "type": "object"}, strict=tool.strict, field="tools")

    def resolve(self, node: Any) -> Any:
        """Return `node` without definitions, and with its reference followed unless a keyword beside it conflicts."""
        for _ in range(MAX_DEPTH):
            if not isinstance(node, dict):
                return {} if node is True else node
            node = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
            if "$ref" not in node or not isinstance(target := self._target(node["$ref"]), dict):
                return node
            own = {key: value for key, value in node.items() if key != "$ref"}
            if self.strict and any(target.get(key, own[key]) != own[key] for key in own.keys() - {"required"}):
                return node
            node = target | own
            if "required" in own and "required" in target:
                node["required"] = [*target["required"], *own["required"]]
        raise OptionError(f"{self.field} has a $ref that leads only to itself. Correct it.", field=self.field)

    def branches(self, node: Any) -> list[Json]:
        """Return alternatives that together make up `node`, each of one type wherever that can be told."""
        return self._branches(node, 0, itertools.count())

    def _branches(self, node: Any, depth: int, visits: Iterator[int]) -> list[Json]:
        if depth > MAX_DEPTH or next(visits) > MAX_BRANCHES:
            cause = f"{self.field} has an anyOf that holds itself, or more than {MAX_BRANCHES:,} alternatives"
            raise OptionError(f"{cause}. Simplify it.", field=self.field)
        node = self.resolve(node)
        if node is False:
            return []
        if "anyOf" in node and not (self.strict and node.keys() - {"anyOf", "type"}):
            shared = {key: value for key, value in node.items() if key != "anyOf"}
            found = [branch for each in node["anyOf"] for branch in self._branches(each, depth + 1, visits)]
            if not self.strict or all(branch.get("type") == shared["type"] for branch in found if shared):
                return [_merge(shared, branch) for branch in found]
        if isinstance(node.get("type"), list) and not node.keys() & {"enum", "const"}:
            return [{**node, "type": kind} for kind in node["type"]]
        return [{"type": "object", **node} if "properties" in node else node]

    def types_of_property(self, key: str) -> set[str]:
        """Return the types that the root object's property `key` may have."""
        types: set[str] = set()
        for root in self.branches(self.root):
            node = root.get("properties", {}).get(key, root.get("additionalProperties", True))
            for branch in self.branches(node):
                types |= types_of(branch)
        return types

    def _target(self, reference: Any) -> Any:
        node: Any = self.root
        try:
            start, *steps = unquote(reference).split("/")
            for step in steps:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return node if start == "#" else None

    def _tidy(self, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given if isinstance(given, bool) else self._malformed("a schema", given, {})
        node: Json = {}
        for key, value in given.items():
            if key not in _KEYWORDS or (value is None and key != "const"):
                continue
            if key in _HOLD_MAP and isinstance(value, Mapping):
                node[key] = {name: self._tidy(each) for name, each in value.items()}
            elif key in _HOLD_LIST and isinstance(value, list | tuple):
                node[key] = [self._tidy(each) for each in value]
            elif key in _HOLD_ONE:
                node[key] = self._tidy(value)
            elif key == "type" and (kinds := _types(value)):
                node[key] = kinds if len(kinds) > 1 else kinds[0]
            elif key in _RULES and _is_well_formed(key, value):
                node[key] = value
            else:
                self._malformed(key, value, None)
        return self._simplify(node, given.get("discriminator"))

    def _simplify(self, node: Json, discriminator: Any) -> Json:
        if node.get("propertyNames") in ({}, {"type": "string"}):  # every key is a string
            del node["propertyNames"]
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if "format" in node and node["format"] not in _FORMATS:  # the standard makes an unknown format a mere note
            version = node.pop("format").removeprefix("uuid")
            if version.isdigit():
                digit = "[0-9a-f]"
                uuid = f"^{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}$"
                node.setdefault("pattern", uuid)
        tag = discriminator.get("propertyName") if isinstance(discriminator, Mapping) else None
        if "oneOf" in node and "anyOf" not in node and (isinstance(tag, str) or not self.strict):
            # A tag with a default is not listed as required, but only the tag tells the branches apart.
            needed = {"required": [tag]} if isinstance(tag, str) else {}
            node["anyOf"] = [_merge(needed, each) if isinstance(each, dict) else each for each in node.pop("oneOf")]
        if len(node) == 1 and len(node.get("allOf", ())) == 1 and isinstance(node["allOf"][0], dict):
            return dict(node["allOf"][0])
        return node

    def _malformed(self, what: str, value: Any, instead: Any) -> Any:
        if self.strict:
            cause = f"{self.field} cannot be enforced: {str(value)[:80]!r} is not valid as {what}"
            raise OptionError(f"{cause}. Correct it.", field=self.field)
        return instead


def type_of(value: Any) -> str:
    """Return a JSON value's type, as a schema names it."""
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")


def types_of(branch: Json) -> set[str]:
    """Return the types that a value of `branch` may have."""
    if (values := listed_values(branch)) is not None:
        return set(map(type_of, values))
    return {branch["type"]} if isinstance(branch.get("type"), str) else set(TYPES)


def item_schemas(node: Json) -> tuple[list[Any], Any]:
    """Return the schemas of an array's first items, and that of the others."""
    first, others = node.get("prefixItems", []), node.get("items", True)
    if isinstance(others, list):  # how older drafts spell a tuple
        return others, node.get("additionalItems", True)
    return first, others


def listed_values(node: Json) -> list[Any] | None:
    """Return the only values that `node` allows, if it lists them."""
    return [node["const"]] if "const" in node else node.get("enum")


def _merge(shared: Json, branch: Json) -> Json:
    merged = shared | branch
    if "required" in shared and "required" in branch:
        merged["required"] = [*shared["required"], *branch["required"]]
    if "properties" in shared and "properties" in branch:
        merged["properties"] = shared["properties"] | branch["properties"]
    return merged


def _types(value: Any) -> list[str]:
    kinds = [_ALIASES.get(str(kind), str(kind)) for kind in (value if isinstance(value, list | tuple) else [value])]
    return kinds if set(kinds) <= set(TYPES) else []


def _is_well_formed(key: str, value: Any) -> bool:
    if key == "required":
        return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
    if key == "enum":
        return isinstance(value, list | tuple) and len(value) > 0
    if key in ("pattern", "format", "$ref"):
        return isinstance(value, str)
    if key.endswith(("Length", "Items", "Properties")) and key != "uniqueItems":
        return type(value) is int and value >= 0
    return key != "type"
